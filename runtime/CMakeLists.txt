find_package(libzip CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
solder_layer(runtime ${sources})
target_link_libraries(solder_runtime
  PUBLIC solder::passes solder::kernels
  PRIVATE solder::reference solder::cpu libzip::zip ${CMAKE_DL_LIBS})
