find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind 2 CONFIG QUIET)
endif()
if(NOT nanobind_FOUND)
  message(STATUS "nanobind was not found, so the Python module is not built")
  return()
endif()
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

set(CMAKE_UNITY_BUILD OFF)
set(sources module.cc planning.cc predicting.cc training.cc)
nanobind_add_module(solder_python NB_DOMAIN solder NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(solder_python PRIVATE solder::solder)
target_include_directories(solder_python SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})

# The same for Python's stable ABI. nanobind would build that only for the Python that runs it.
set(SOLDER_ABI3_HEADERS "" CACHE PATH "Python 3.12's headers, for a module that any later one loads too")
if(EXISTS "${SOLDER_ABI3_HEADERS}")
  add_library(solder_python_abi3 MODULE ${sources} ${NB_DIR}/src/nb_combined.cpp)
  target_link_libraries(solder_python_abi3 PRIVATE solder::solder)
  target_include_directories(solder_python_abi3 SYSTEM PRIVATE
    ${SOLDER_ABI3_HEADERS} ${NB_DIR}/include ${NB_DIR}/ext/robin_map/include ${DLPACK_INCLUDE_DIR})
  target_compile_definitions(solder_python_abi3 PRIVATE Py_LIMITED_API=0x030C0000 NB_DOMAIN=solder)
  target_compile_options(solder_python_abi3 PRIVATE -O1 -w -fno-strict-aliasing)
  set_target_properties(solder_python_abi3 PROPERTIES PREFIX "" OUTPUT_NAME _core.abi3
    CXX_VISIBILITY_PRESET hidden EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD ON)
  set_source_files_properties(${NB_DIR}/src/nb_combined.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()

# The build folder gets the installed package's layout, so PYTHONPATH=build/python imports it.
set(package ${PROJECT_BINARY_DIR}/python/solder)
set_target_properties(solder_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB files CONFIGURE_DEPENDS solder/*.py)
foreach(file ${files} ${CMAKE_CURRENT_SOURCE_DIR}/solder/torch ${PROJECT_BINARY_DIR}/bin)
  cmake_path(GET file FILENAME name)
  file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
endforeach()
