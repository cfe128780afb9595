# The kernels' own sources, compiled as C++, with stand-ins for CUDA's libraries.
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/src/gpu/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(solder_emulated_kernels OBJECT ${kernels})
target_compile_options(solder_emulated_kernels PRIVATE
  -include ${CMAKE_CURRENT_SOURCE_DIR}/emulator/simt.h -Wno-unknown-pragmas)

file(READ emulator/generated.cuh prelude)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS emulator/generated.cuh)
configure_file(emulator/generated.cc.in generated.cc @ONLY)

file(GLOB sources CONFIGURE_DEPENDS emulator/*.cc)
if(NOT CUDNN_INCLUDE_DIR)
  list(FILTER sources EXCLUDE REGEX /cudnn[a-z_]*.cc$)
endif()
add_library(solder_emulator OBJECT ${sources} ${CMAKE_CURRENT_BINARY_DIR}/generated.cc)

foreach(target solder_emulated_kernels solder_emulator)
  target_link_libraries(${target} PUBLIC solder_cuda_headers)
  # Fast enough to run under the sanitizers. Those must check shared memory too, and must leave a
  # fiber's frames on the fiber's own stack.
  target_compile_options(${target} PRIVATE -O1 -fno-strict-aliasing
    "$<$<CXX_COMPILER_ID:GNU>:-fsanitize-sections=simt_shared;--param=asan-use-after-return=0>")
endforeach()
target_compile_options(solder_emulator PRIVATE -fopenmp-simd)
solder_cuda_module(solder_cuda_emulated solder_emulated_kernels solder_emulator)

# These link all of that directly, to call the stand-ins and to plant faults between the parts.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(solder_emulator_tests ${sources})
target_link_libraries(solder_emulator_tests PRIVATE
  solder_test_support solder_cuda_host solder_emulated_kernels solder_emulator)
target_link_options(solder_emulator_tests PRIVATE LINKER:--wrap=cublasLtMatrixLayoutCreate)
add_dependencies(solder_quick_tests solder_cuda_emulated solder_emulator_tests)
add_test(NAME emulator COMMAND solder_emulator_tests --gtest_brief=1)

# The kernels once more, reporting each load and store, to hold a plan's bytes to the real ones.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_library(solder_counted_kernels OBJECT ${kernels})
  target_link_libraries(solder_counted_kernels PUBLIC solder_cuda_headers)
  target_compile_options(solder_counted_kernels PRIVATE
    -include ${CMAKE_CURRENT_SOURCE_DIR}/emulator/simt.h -Wno-unknown-pragmas -Og -fno-strict-aliasing
    -fsanitize=kernel-address --param=asan-instrumentation-with-call-threshold=0)
  set_target_properties(solder_counted_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_executable(solder_counted_tests counted/accesses.cc counted/plan_test.cc)
  target_link_libraries(solder_counted_tests PRIVATE
    solder_test_support solder_cuda_host solder_counted_kernels solder_emulator)
  add_test(NAME counted COMMAND solder_counted_tests --gtest_brief=1)
  set_tests_properties(counted PROPERTIES LABELS slow)
endif()
