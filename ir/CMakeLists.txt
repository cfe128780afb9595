find_package(ONNX 1.22 CONFIG REQUIRED)
find_package(simdutf CONFIG REQUIRED)

solder_room(base PRIVATE simdutf::simdutf)
solder_room(core PUBLIC solder::base)
solder_room(ops PUBLIC solder::core PRIVATE solder::core_sources)
solder_room(onnx PUBLIC solder::core
  PRIVATE solder::core_sources ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf absl::flat_hash_map)

add_library(solder_ir INTERFACE)
add_library(solder::ir ALIAS solder_ir)
target_link_libraries(solder_ir INTERFACE solder::ops solder::onnx)

# Abseil, under Protobuf, would change its ABI when sanitized, and GCC's null checks stop one of its
# constant expressions from compiling.
target_compile_definitions(solder_onnx PRIVATE NDEBUG_SANITIZER)
target_compile_options(solder_onnx PRIVATE -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
