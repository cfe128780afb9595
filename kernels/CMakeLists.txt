solder_layer(kernels src/block_layout.cc src/device.cc src/kernel.cc src/layout.cc)
target_link_libraries(solder_kernels PUBLIC solder::ir)

add_subdirectory(reference)
add_subdirectory(cpu)
