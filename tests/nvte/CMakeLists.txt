include(GoogleTest)

add_executable(fuse8_nvte_tests
  calls.cpp harness.cpp
  casts_test.cpp fault_test.cpp handles_test.cpp norms_test.cpp programs_test.cpp refusals_test.cpp)
target_link_libraries(fuse8_nvte_tests PRIVATE
  GTest::gtest_main GTest::gmock Threads::Threads fuse8 fuse8_nvte fuse8_support fuse8_test_draws)
gtest_discover_tests(fuse8_nvte_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)

# The library reads FUSE8_CHECK once, so this takes a process of its own.
add_test(NAME nvte.mixed_memory COMMAND fuse8_nvte_tests --gtest_filter=*.RefusesHostMemory*/cuda)
set_tests_properties(nvte.mixed_memory PROPERTIES ENVIRONMENT FUSE8_CHECK=1 SKIP_REGULAR_EXPRESSION SKIPPED)

# programs_test.cpp runs these. It finds them beside itself, and in ../lib.
add_executable(fuse8_nvte_c_program programs/c_program.c)
target_link_libraries(fuse8_nvte_c_program PRIVATE fuse8_nvte)
# The C++ linker brings in the sanitizer runtimes that the libraries may have been built with.
set_target_properties(fuse8_nvte_c_program PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF LINKER_LANGUAGE CXX)
target_compile_options(fuse8_nvte_c_program PRIVATE -Wall -Wextra -Wpedantic)
if(CUDAToolkit_INCLUDE_DIRS)
  # So the headers are compiled as C beside CUDA's in this build, and alone in a build for the CPU.
  target_include_directories(fuse8_nvte_c_program SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()

add_executable(fuse8_overlay_driver programs/overlay_driver.cpp)
target_link_libraries(fuse8_overlay_driver PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(fuse8_overlay_driver PRIVATE ${PROJECT_SOURCE_DIR}/include)

add_library(fuse8_stand_in_host MODULE programs/stand_in_host.cpp)
target_include_directories(fuse8_stand_in_host PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_options(fuse8_stand_in_host PRIVATE "LINKER:-soname,libtransformer_engine.so")
set_target_properties(fuse8_stand_in_host PROPERTIES CXX_VISIBILITY_PRESET default NO_SONAME ON)

add_library(fuse8_stand_in_driver MODULE programs/stand_in_driver.cpp)
target_link_options(fuse8_stand_in_driver PRIVATE "LINKER:-soname,libcuda.so.1")
set_target_properties(fuse8_stand_in_driver PROPERTIES CXX_VISIBILITY_PRESET default NO_SONAME ON)

add_dependencies(fuse8_nvte_tests
  fuse8_nvte_c_program fuse8_overlay_driver fuse8_stand_in_host fuse8_stand_in_driver fuse8_overlay)

# The forms that TransformerEngine's PyTorch layer calls, checked and timed under the overlay.
if(TARGET fuse8_cli)
  add_test(NAME cli.bench_overlay
    COMMAND fuse8_cli bench --device cpu --shapes 64x160 --cases "cast_t*"
            --peer $<TARGET_FILE:fuse8_stand_in_host> --preload $<TARGET_FILE:fuse8_overlay>)
  # The stand-in alone computes nothing and fails its cells, so the table decides, not the exit status.
  set_tests_properties(cli.bench_overlay PROPERTIES
    PASS_REGULAR_EXPRESSION "cast_t_dbias_dgelu +[a-z0-9_]+.fuse8_overlay +[0-9]"
    FAIL_REGULAR_EXPRESSION "fuse8_overlay +(-|FAIL)")
endif()
