find_package(ONNX 1.22 CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
solder_layer(ir ${sources})
target_link_libraries(solder_ir PRIVATE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf)

# Abseil, under Protobuf, would change its ABI when sanitized, and GCC's null checks stop one of its
# constant expressions from compiling.
target_compile_definitions(solder_ir PRIVATE NDEBUG_SANITIZER)
set_source_files_properties(src/proto/text.cc PROPERTIES
  COMPILE_OPTIONS -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
