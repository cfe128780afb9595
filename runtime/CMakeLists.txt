find_package(libzip CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
solder_layer(runtime ${sources})
target_link_libraries(solder_runtime
  PUBLIC solder::passes solder::kernels
  PRIVATE solder::reference solder::cpu libzip::zip ${CMAKE_DL_LIBS})
target_include_directories(solder_runtime PRIVATE judge)
add_subdirectory(judge)

set(MPI_CXX_SKIP_MPICXX ON)
if(SOLDER_MPI)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(SOLDER_MPI AND MPI_FOUND)
  add_library(solder_mpi MODULE mpi/world.cc)
  target_link_libraries(solder_mpi PRIVATE solder::solder MPI::MPI_CXX)
  target_compile_definitions(solder_mpi PRIVATE SOLDER_VERSION="${PROJECT_VERSION}")
elseif(SOLDER_MPI)
  message(STATUS "MPI was not found, so training runs in one process")
endif()
