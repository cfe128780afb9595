# The process in which ONNX Runtime judges. It loads that when it starts, so it links nothing.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h REQUIRED
  PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)
cmake_path(GET ONNXRUNTIME_LIBRARY PARENT_PATH folder)

# A sanitizer would take the memory that it is allowed, and report on code that is not ours.
foreach(flags CMAKE_CXX_FLAGS CMAKE_CXX_FLAGS_DEBUG)
  string(REGEX REPLACE "-f(no-)?sanitize[^ ]*" "" ${flags} "${${flags}}")
endforeach()
add_executable(solder_judge main.cc)
target_include_directories(solder_judge SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(solder_judge PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(solder_judge PROPERTIES OUTPUT_NAME solder-judge
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}
  BUILD_RPATH ${folder} INSTALL_RPATH "$ORIGIN;${folder}")
add_dependencies(solder_library solder_judge)
