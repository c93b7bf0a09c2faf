add_executable(first_steps first_steps.cpp)
target_link_libraries(first_steps PRIVATE fuse8)
add_test(NAME first_steps COMMAND first_steps)

if(NOT FUSE8_WITH_CUDA OR CUDAToolkit_VERSION VERSION_LESS 12.9)
  message(STATUS "Skipping fp8_mlp_step: cuBLASLt's block scaling needs CUDA 12.9")
  return()
endif()

add_executable(fp8_mlp_step fp8_mlp_step.cpp)
target_link_libraries(fp8_mlp_step PRIVATE fuse8 fuse8_support CUDA::cublasLt fmt::fmt-header-only)

add_test(NAME fp8_mlp_step COMMAND fp8_mlp_step)
set_tests_properties(fp8_mlp_step PROPERTIES SKIP_RETURN_CODE 77)
