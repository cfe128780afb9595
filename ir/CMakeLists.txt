find_package(ONNX 1.22 CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
solder_layer(ir ${sources})
target_link_libraries(solder_ir PRIVATE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf)
