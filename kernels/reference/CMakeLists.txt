file(GLOB sources CONFIGURE_DEPENDS src/*.cc)
solder_layer(reference ${sources})
target_link_libraries(solder_reference PUBLIC solder::kernels)
