find_package(CLI11 2 CONFIG REQUIRED)
find_package(nlohmann_json 3 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS cli/*.cc)
add_executable(solder ${sources})
target_link_libraries(solder PRIVATE solder::solder CLI11::CLI11 nlohmann_json::nlohmann_json)
find_package(mimalloc 3 CONFIG QUIET)
if(mimalloc_FOUND)
  add_library(solder_allocator OBJECT allocator.cc)
  target_link_libraries(solder_allocator PUBLIC mimalloc)
  target_link_libraries(solder PRIVATE solder_allocator)
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cli/report.html)
file(READ cli/report.html page)
file(CONFIGURE OUTPUT generated/report_page.h @ONLY
  CONTENT "inline constexpr const char* kReportPage = R\"page(@page@)page\";\n")
target_include_directories(solder SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
# Parsing a command line needs no speed, and this halves the compile time.
set_source_files_properties(cli/main.cc PROPERTIES COMPILE_OPTIONS -O0)

# What users need, without the tests.
add_custom_target(solder_programs DEPENDS solder $<TARGET_NAME_IF_EXISTS:solder_cuda> $<TARGET_NAME_IF_EXISTS:solder_mpi>)

add_executable(solder_bench_worker bench/worker.cc)
target_link_libraries(solder_bench_worker PRIVATE solder::solder)
add_executable(solder_bench_decoder bench/decoder.cc)
target_link_libraries(solder_bench_decoder PRIVATE solder::solder)
if(NOT SOLDER_TESTS)
  set_target_properties(solder_bench_worker solder_bench_decoder PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

if(SOLDER_PYTHON)
  add_subdirectory(python)
endif()
