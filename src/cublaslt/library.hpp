// cuBLASLt, loaded on first use.
#pragma once

#include <cublasLt.h>

#include <string>

#include "fuse8/view.hpp"

namespace fuse8::cublaslt {

struct Library {
  std::string missing;  // Why, if it did not load.
  std::size_t version = 0;

  decltype(&cublasLtCreate) create = nullptr;
  decltype(&cublasLtGetStatusString) describe = nullptr;
  decltype(&cublasLtMatmulDescCreate) create_operation = nullptr;
  decltype(&cublasLtMatmulDescDestroy) destroy_operation = nullptr;
  decltype(&cublasLtMatmulDescSetAttribute) set_attribute = nullptr;
  decltype(&cublasLtMatrixLayoutCreate) create_layout = nullptr;
  decltype(&cublasLtMatrixLayoutDestroy) destroy_layout = nullptr;
  decltype(&cublasLtMatmulPreferenceCreate) create_preference = nullptr;
  decltype(&cublasLtMatmulPreferenceDestroy) destroy_preference = nullptr;
  decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference = nullptr;
  decltype(&cublasLtMatmulAlgoGetHeuristic) find_algorithm = nullptr;
  decltype(&cublasLtMatmul) multiply = nullptr;
};

const Library& library();

void check(cublasStatus_t status, const char* what);

// One for each device, which must be current. Threads share it.
cublasLtHandle_t handle(Device device);

}  // namespace fuse8::cublaslt
