find_package(hwy 1.4 CONFIG REQUIRED)
find_package(dnnl 3 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB sources CONFIGURE_DEPENDS src/*.cc)
solder_layer(cpu ${sources})
target_link_libraries(solder_cpu
  PUBLIC solder::kernels
  PRIVATE solder::reference DNNL::dnnl hwy::hwy OpenMP::OpenMP_CXX)
# Only the multiply-adds that the source spells are fused, so a product rounds alike in every loop.
target_compile_options(solder_cpu PRIVATE -ffp-contract=off)
# It includes itself, once for each instruction set.
set_source_files_properties(src/vector_kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(SOLDER_NATIVE)
  set_source_files_properties(src/vector_kernels.cc PROPERTIES
    COMPILE_OPTIONS -march=native COMPILE_DEFINITIONS HWY_COMPILE_ONLY_STATIC)
endif()
