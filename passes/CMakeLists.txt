file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
solder_layer(passes ${sources})
target_link_libraries(solder_passes PUBLIC solder::ir PRIVATE solder::reference ${CMAKE_DL_LIBS})
