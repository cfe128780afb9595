cmake_minimum_required(VERSION 3.25)
project(solder VERSION 0.1.0 LANGUAGES CXX)

option(SOLDER_TESTS "Build the tests when GoogleTest is found" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-fno-semantic-interposition>")

# A layer sees only the headers of the layers that it links, so an upward include does not compile.
function(solder_layer name)
  add_library(solder_${name} STATIC ${ARGN})
  add_library(solder::${name} ALIAS solder_${name})
  target_include_directories(solder_${name} PUBLIC include PRIVATE src)
  target_compile_features(solder_${name} PUBLIC cxx_std_20)
endfunction()

add_subdirectory(ir)
add_subdirectory(kernels)
add_subdirectory(passes)
add_subdirectory(runtime)
add_subdirectory(models)
add_subdirectory(tools)
