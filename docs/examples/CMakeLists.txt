cmake_minimum_required(VERSION 3.25)
project(solder_examples CXX)
find_package(solder CONFIG REQUIRED)

add_executable(predict predict.cc)
target_link_libraries(predict PRIVATE solder::solder)

foreach(plugin rule pass fused_op)
  add_library(${plugin} MODULE ${plugin}.cc)
  target_link_libraries(${plugin} PRIVATE solder::solder)
endforeach()
