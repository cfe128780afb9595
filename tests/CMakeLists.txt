add_library(solder_test_support OBJECT support/devices.cc support/support.cc)
target_include_directories(solder_test_support PUBLIC .)
target_link_libraries(solder_test_support PUBLIC solder::solder GTest::gmock_main Threads::Threads)
target_compile_definitions(solder_test_support PRIVATE SOLDER_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# Test code is not where the time goes, and optimizing it doubles the time to build it.
target_compile_options(solder_test_support PUBLIC -O0)

file(GLOB sources CONFIGURE_DEPENDS fuzz/*_test.cc ir/*.cc kernels/*.cc passes/*.cc runtime/*.cc)
list(FILTER sources EXCLUDE REGEX "allocation_test|threads_test")
add_executable(solder_tests ${sources})
target_link_libraries(solder_tests PRIVATE
  solder_test_support solder::data_sources solder::verification_sources ${CMAKE_DL_LIBS})

add_executable(solder_property_tests properties/properties_test.cc properties/random_graph.cc)
target_link_libraries(solder_property_tests PRIVATE solder_test_support)

# It replaces the global operator new.
add_executable(solder_allocation_test runtime/allocation_test.cc)
target_link_libraries(solder_allocation_test PRIVATE solder_test_support)

# It is all that the ThreadSanitizer build needs.
add_executable(solder_threads_test runtime/threads_test.cc)
target_link_libraries(solder_threads_test PRIVATE solder_test_support)

# All that the tests without the label "slow" need, and so all that AddressSanitizer's build makes.
add_custom_target(solder_quick_tests DEPENDS solder_tests solder_allocation_test solder_threads_test)

# The command line's own objects, entered through another `main`.
add_executable(solder_batch tools/batch.cc $<TARGET_OBJECTS:solder>)
target_link_libraries(solder_batch PRIVATE solder::solder)
target_link_options(solder_batch PRIVATE LINKER:--wrap=main)

# The fuzz preset links this with libFuzzer. Otherwise it is here for the linter.
add_library(solder_fuzz_entry OBJECT EXCLUDE_FROM_ALL fuzz/main.cc)
target_include_directories(solder_fuzz_entry PRIVATE .)
target_link_libraries(solder_fuzz_entry PUBLIC solder::solder PRIVATE solder::data_sources)
if(CMAKE_CXX_FLAGS_DEBUG MATCHES fuzzer)
  add_executable(solder_fuzz)
  target_link_libraries(solder_fuzz PRIVATE solder_fuzz_entry)
  target_link_options(solder_fuzz PRIVATE -fsanitize=fuzzer)
  target_link_options(solder_library PRIVATE LINKER:-z,undefs)
endif()

# For the linter. The tests build these against the installed package.
file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/examples/*.cc)
add_library(solder_examples OBJECT EXCLUDE_FROM_ALL ${sources})
target_link_libraries(solder_examples PRIVATE solder::solder)
set_target_properties(solder_examples PROPERTIES UNITY_BUILD OFF)

function(solder_suite name filter)
  add_test(NAME ${name} COMMAND solder_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests.\n\\[  SKIPPED \\] [0-9]+ tests.\n$" ${ARGN})
endfunction()
set(sweeps Law.HoldsInEveryVariant*:Verify.IsNotAlarmedWhenItsFirstRuns*:FusedAttention.TakesScalesMasks*)
solder_suite(quick -FullSize*:*Kernels*:*/cuda*:*/emulated*:${sweeps})
solder_suite(sweeps ${sweeps} LABELS slow)
# The sanitizers take the kernels' tests with one number of threads, and in one order of the emulator's.
set(three_threads *Kernels*/cpu:*Kernels*/cpu_*_3)
set(other_orders *Kernels*/emulated_forward:*Kernels*/emulated_reversed)
solder_suite(kernels ${three_threads}:*Kernels*/reference)
solder_suite(kernels_other_threads *Kernels*/cpu*-${three_threads} LABELS slow)
solder_suite(emulated */emulated*-FullSize*:${other_orders})
# By then the kernels are compiled.
solder_suite(emulated_other_orders ${other_orders} LABELS slow DEPENDS emulated)
solder_suite(gpu */cuda*)
# In these six, any two of the five choices meet in each of their four combinations.
set(sample
  pre_res1_drop11_tenth post_res1_drop11_tiny pre_res1_drop00_tiny
  pre_res0_drop10_tenth post_res0_drop01_tenth post_res0_drop00_tiny)
foreach(variant ${sample})
  solder_suite(regression_${variant} FullSize/Regression*/cpu_*_${variant} LABELS slow)
endforeach()
add_test(NAME regression_all CONFIGURATIONS Exhaustive
  COMMAND solder_tests --gtest_brief=1 --gtest_filter=FullSize/Regression*/cpu*)
solder_suite(regression_16_bit FullSize/HalfRegression*-*/cuda LABELS slow)
add_test(NAME properties COMMAND solder_property_tests)
set_tests_properties(properties PROPERTIES LABELS slow)
add_test(NAME allocation COMMAND solder_allocation_test)
add_test(NAME threads COMMAND solder_threads_test)

find_package(Python 3.11 COMPONENTS Interpreter)
if(Python_FOUND)
  set(pytest Python::Interpreter -B -m pytest -q)
  add_test(NAME command_line COMMAND ${pytest} tests/tools --ignore=tests/tools/library WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  add_test(NAME library COMMAND ${pytest} tests/tools/library WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(command_line library PROPERTIES LABELS slow ENVIRONMENT
    "SOLDER=$<TARGET_FILE:solder>;CXX=${CMAKE_CXX_COMPILER};PYTHONPATH=${PROJECT_BINARY_DIR}/python")
  # They are the longest, so they start first and the others run beside them.
  set_tests_properties(command_line library PROPERTIES COST 1000)
endif()

if(SOLDER_CUDA AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_subdirectory(cuda)
endif()
