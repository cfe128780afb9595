add_library(solder_cuda_headers INTERFACE)
target_include_directories(solder_cuda_headers INTERFACE src)
target_include_directories(solder_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(solder_cuda_headers INTERFACE solder::solder)

file(READ src/codegen/prelude.cuh prelude)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/codegen/prelude.cuh)
configure_file(src/codegen/prelude.cc.in prelude.cc @ONLY)

file(GLOB sources CONFIGURE_DEPENDS module.cc src/*.cc src/codegen/*.cc src/convolution/*.cc
  src/nccl/*.cc)
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(CUDNN_INCLUDE_DIR)
  target_include_directories(solder_cuda_headers SYSTEM INTERFACE ${CUDNN_INCLUDE_DIR})
else()
  message(STATUS "cuDNN's headers were not found, so the CUDA back end refuses convolutions")
  list(FILTER sources EXCLUDE REGEX /cudnn.cc$)
  list(APPEND sources no_cudnn.cc)
endif()
add_library(solder_cuda_host OBJECT ${sources} ${CMAKE_CURRENT_BINARY_DIR}/prelude.cc)
target_link_libraries(solder_cuda_host PUBLIC solder_cuda_headers Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(solder_cuda_host PRIVATE SOLDER_VERSION="${PROJECT_VERSION}")

# A loadable back end: the host code, with `ARGN` for the kernels and CUDA's libraries.
function(solder_cuda_module name)
  add_library(${name} MODULE)
  target_link_libraries(${name} PRIVATE solder_cuda_host ${ARGN})
  target_link_options(${name} PRIVATE
    LINKER:--no-undefined LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()

file(GLOB sources CONFIGURE_DEPENDS src/gpu/*.cu)
list(FILTER sources EXCLUDE REGEX wgmma)
add_library(solder_cuda_gpu OBJECT ${sources})
# No other architecture has wgmma, and no later one will.
add_library(solder_cuda_hopper OBJECT src/gpu/attention_wgmma.cu)
set_target_properties(solder_cuda_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
foreach(target solder_cuda_gpu solder_cuda_hopper)
  target_link_libraries(${target} PUBLIC solder_cuda_headers CUDA::cudart_static CUDA::cublasLt)
  target_compile_features(${target} PRIVATE cuda_std_20)
  # Left to choose, nvcc rounds a product in one use and not in the next, and x·y - x·y is no longer 0.
  # The kernels spell out each fused multiply-add, so the emulator rounds as the GPU does.
  target_compile_options(${target} PRIVATE
    --fmad=false --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
endforeach()
solder_cuda_module(solder_cuda solder_cuda_gpu solder_cuda_hopper)
target_sources(solder_cuda PRIVATE real_libraries.cc)
