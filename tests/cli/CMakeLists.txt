add_executable(fuse8_cli_tests check_test.cpp)
target_link_libraries(fuse8_cli_tests PRIVATE fuse8_bench GTest::gtest_main)
gtest_discover_tests(fuse8_cli_tests DISCOVERY_MODE PRE_TEST)

add_test(NAME cli.info COMMAND fuse8_cli info)
add_test(NAME cli.demo COMMAND fuse8_cli demo --device cpu)
set_tests_properties(cli.demo PROPERTIES FAIL_REGULAR_EXPRESSION "ok +[0-9.]+ +[0-9] ")
add_test(NAME cli.gemms COMMAND fuse8_cli bench --gemms --device cpu)
add_test(NAME cli.bench
  COMMAND fuse8_cli bench --device cpu --shapes 131x133,1x5 --json bench.json --markdown bench.md)
add_test(NAME cli.bench_other_formats
  COMMAND fuse8_cli bench --device cpu --shapes 35x70 --input f32 --output e5m2 --latency)
add_test(NAME cli.bench_widths COMMAND fuse8_cli bench --device cpu --cases rms_fwd --widths 4096:4096:1,8192:9000:4096)
set_tests_properties(cli.bench_widths PROPERTIES PASS_REGULAR_EXPRESSION "rms_fwd +2/2 ")
add_test(NAME cli.bench_host COMMAND fuse8_cli bench --device cpu --shapes 16x32 --input f16 --host)
# Every case but the residual add, which the nvte ABI lacks. A refusal would leave the exit status alone.
add_test(NAME cli.bench_peer
  COMMAND fuse8_cli bench --device cpu --shapes 64x160 --cases "[!a]*" --peer $<TARGET_FILE:fuse8_nvte>)
set_tests_properties(cli.bench_peer PROPERTIES FAIL_REGULAR_EXPRESSION "_[a-z0-9]+ +fuse8_nvte +-")

function(fuse8_cli_failure_test name arguments message)
  add_test(NAME cli.${name}
    COMMAND "${CMAKE_COMMAND}" "-DPROGRAM=$<TARGET_FILE:fuse8_cli>" "-DARGUMENTS=${arguments}"
            "-DMESSAGE=${message}" -P "${CMAKE_CURRENT_SOURCE_DIR}/expect_failure.cmake")
endfunction()

# One core decodes, sums and transposes bytes far more slowly than it copies them.
fuse8_cli_failure_test(missed_target
  "bench --device cpu --cases fp8_t_dbias --shapes 2048x2048 --check" "missed [12] of 2 targets")
set_tests_properties(cli.missed_target PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)
fuse8_cli_failure_test(missed_width "bench --device cpu --cases ln_fwd_block_t --widths 4096:4096:1 --check" "< 0.78 \\(target")
fuse8_cli_failure_test(no_target "bench --device cpu --cases cast_t --shapes 4099x3001 --check" "has a target")
fuse8_cli_failure_test(bad_shape "bench --device cpu --shapes 12x" "is no shape")
fuse8_cli_failure_test(bad_case "bench --device cpu --cases nothing" "no case matches")
fuse8_cli_failure_test(bad_knob "bench --device cpu --sweep nothing=1" "there is no knob")
fuse8_cli_failure_test(bad_peer "bench --device cpu --peer ./nothing.so" "cannot load")
