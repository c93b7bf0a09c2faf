find_package(GTest REQUIRED)
find_package(Threads REQUIRED)
include(GoogleTest)

# The time goes into the library and the reference, and optimizing the tests further doubles their build.
if(CMAKE_CXX_FLAGS_RELEASE MATCHES -O3)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)
endif()

# The property tests of both programs use it.
add_library(fuse8_test_draws STATIC api/harness/draws.cpp)
target_include_directories(fuse8_test_draws PUBLIC api)
target_link_libraries(fuse8_test_draws PUBLIC GTest::gtest)

add_executable(fuse8_tests
  api/harness/arena.cpp
  api/harness/chains.cpp
  api/harness/expected.cpp
  api/harness/groups.cpp
  api/harness/losses.cpp
  api/harness/matrix.cpp
  api/harness/norms.cpp
  api/harness/operations.cpp
  api/harness/outputs.cpp
  api/harness/random_specs.cpp
  api/harness/recipes.cpp
  api/harness/report.cpp
  api/harness/rotary.cpp
  api/harness/sources.cpp
  api/harness/target.cpp
  api/harness/transposes.cpp
  api/accuracy_test.cpp
  api/backend_test.cpp
  api/chain_refusal_test.cpp
  api/chain_test.cpp
  api/context_test.cpp
  api/experts_test.cpp
  api/field_test.cpp
  api/groups_refusal_test.cpp
  api/groups_test.cpp
  api/kernels_test.cpp
  api/loss_test.cpp
  api/norm_test.cpp
  api/offsets_test.cpp
  api/promises_test.cpp
  api/property_test.cpp
  api/quantize_test.cpp
  api/recipe_test.cpp
  api/refusal_test.cpp
  api/rotary_test.cpp
  api/rounding_test.cpp
  api/statistics_test.cpp
  api/transpose_test.cpp)
if(FUSE8_WITH_CUDA)
  target_sources(fuse8_tests PRIVATE api/harness/busy_card.cu)
  set_source_files_properties(api/harness/busy_card.cu PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

  # NVTX's headers come with CUDA. The test needs no GPU.
  add_library(fuse8_nvtx_recorder MODULE api/harness/nvtx_recorder.cpp)
  target_include_directories(fuse8_nvtx_recorder SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_sources(fuse8_tests PRIVATE api/nvtx_test.cpp)
  add_dependencies(fuse8_tests fuse8_nvtx_recorder)
endif()
# src/ is there for the library's inner hooks alone: expected values never come from the library's own rules.
target_include_directories(fuse8_tests PRIVATE api ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fuse8_tests PRIVATE
  fuse8 fuse8_support fuse8_test_draws GTest::gtest_main GTest::gmock fmt::fmt Threads::Threads
  ${CMAKE_DL_LIBS})
target_precompile_headers(fuse8_tests PRIVATE api/harness/precompiled.hpp)

# Only a kernel takes its one argument as a const value.
file(GLOB kernel_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/kernels/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel_files})
set(families)
foreach(path IN LISTS kernel_files)
  file(READ ${path} source)
  string(REGEX MATCHALL "__global__[^;{]*\\(const " heads "${source}")
  list(TRANSFORM heads REPLACE ".*[ \n]([a-z_]+)\\(const $" "\\1")
  list(APPEND families ${heads})
endforeach()
list(JOIN families " " families)
set_property(SOURCE api/kernels_test.cpp PROPERTY COMPILE_DEFINITIONS FUSE8_KERNEL_FAMILIES="${families}")

# ctest gives each test its own process, so the tests of a first call do make the first call.
gtest_discover_tests(fuse8_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)

# Parts that the library does not export.
add_executable(fuse8_internal_tests
  api/policy_test.cpp api/registry_test.cpp ${PROJECT_SOURCE_DIR}/src/plan/registry.cpp ${PROJECT_SOURCE_DIR}/src/plan/key.cpp)
target_link_libraries(fuse8_internal_tests PRIVATE fuse8_internal fuse8_policy GTest::gtest_main Threads::Threads)
if(FUSE8_WITH_CUDA)
  # It has a fake in place of the CUDA runtime.
  target_sources(fuse8_internal_tests PRIVATE api/launcher_test.cpp ${PROJECT_SOURCE_DIR}/src/cuda/launcher.cpp)
  target_include_directories(fuse8_internal_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()
gtest_discover_tests(fuse8_internal_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

add_test(NAME cpu_baseline COMMAND fuse8_tests --gtest_filter=-*/cuda:*/cudnn --gtest_brief=1)
set_tests_properties(cpu_baseline PROPERTIES ENVIRONMENT FUSE8_CPU=baseline)

# Only the whole suite can tell whether it reaches every kernel.
add_test(NAME every_kernel COMMAND fuse8_tests --gtest_filter=EveryKernel.*/cuda)
set_tests_properties(every_kernel PROPERTIES SKIP_REGULAR_EXPRESSION SKIPPED)

add_test(NAME architectures COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/architectures.cmake)

if(FUSE8_BUILD_TOOLS)
  add_subdirectory(cli)
endif()
add_subdirectory(nvte)
