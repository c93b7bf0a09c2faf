function(fuse8_add_example source library)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${library})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

fuse8_add_example(first_steps.cpp fuse8::fuse8)
fuse8_add_example(recipes.cpp fuse8::fuse8)
fuse8_add_example(te_structs.cpp fuse8::nvte)
fuse8_add_example(from_c.c fuse8::nvte)

if(NOT FUSE8_WITH_CUDA OR CUDAToolkit_VERSION VERSION_LESS 12.9)
  message(STATUS "Skipping fp8_mlp_step: cuBLASLt's block scaling needs CUDA 12.9")
  return()
endif()

add_executable(fp8_mlp_step fp8_mlp_step.cpp)
target_link_libraries(fp8_mlp_step PRIVATE fuse8 fuse8_support CUDA::cublasLt fmt::fmt)

add_test(NAME fp8_mlp_step COMMAND fp8_mlp_step)
set_tests_properties(fp8_mlp_step PROPERTIES SKIP_RETURN_CODE 77)
