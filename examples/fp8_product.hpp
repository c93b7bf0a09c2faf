// cuBLASLt's FP8 product, on fuse8's outputs as they are: no data or scale is copied or reordered.
#pragma once

#include <cublasLt.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>

#include "fuse8/fuse8.hpp"
#include "support/buffer.hpp"

namespace fuse8::example {

// One direction of a quantized matrix. The product sums along its rows.
struct Operand {
  ConstView data;
  Scaling scaling;
  const void* scale_inv;
};

inline Operand rowwise(const Output& q) { return {q.rowwise, q.scaling, q.rowwise_scale_inv.data}; }
inline Operand columnwise(const Output& q) { return {q.columnwise, q.scaling, q.columnwise_scale_inv.data}; }

class Fp8Product {
 public:
  explicit Fp8Product(Device device) : workspace_(std::size_t{32} << 20U, device) {
    cublasLtHandle_t handle = nullptr;
    check(cublasLtCreate(&handle));
    handle_.reset(handle);
  }

  // out = a b^T + bias, on the default stream. The bias is optional, and BF16. Only one operand may be
  // `Block2D`.
  void operator()(const Operand& a, const Operand& b, const View& out, const ConstView& bias = {}) const {
    // cuBLASLt is column-major, so it computes out^T = b a^T: its A is our b. That is the TN form, the only
    // one that FP8 has on Hopper, and the reason why backward needs transposed copies.
    cublasLtMatmulDescOpaque_t product{};
    check(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(product, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set(product, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scale_mode(b.scaling));
    set(product, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scale_mode(a.scaling));
    set(product, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, b.scale_inv);
    set(product, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, a.scale_inv);
    if (bias.present()) {
      set(product, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data);
    }
    cublasLtMatrixLayoutOpaque_t left = layout_of(b.data);
    cublasLtMatrixLayoutOpaque_t right = layout_of(a.data);
    cublasLtMatrixLayoutOpaque_t result = layout_of(out);

    const std::size_t bytes = workspace_.size();
    cublasLtMatmulPreferenceOpaque_t preference{};
    check(cublasLtMatmulPreferenceInit(&preference));
    check(cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &bytes,
                                               sizeof bytes));
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check(cublasLtMatmulAlgoGetHeuristic(handle_.get(), &product, &left, &right, &result, &result,
                                         &preference, 1, &best, &found));
    if (found == 0) check(CUBLAS_STATUS_NOT_SUPPORTED);

    const float alpha = 1;
    const float beta = 0;
    check(cublasLtMatmul(handle_.get(), &product, &alpha, b.data.data, &left, a.data.data, &right, &beta,
                         out.data, &result, out.data, &result, &best.algo, workspace_.data(), bytes,
                         nullptr));
  }

 private:
  static void check(cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    throw std::runtime_error(std::string("cuBLASLt: ") + cublasLtGetStatusString(status));
  }

  template <class T>
  static void set(cublasLtMatmulDescOpaque_t& product, cublasLtMatmulDescAttributes_t attribute, T value) {
    check(cublasLtMatmulDescSetAttribute(&product, attribute, &value, sizeof value));
  }

  static cublasLtMatmulMatrixScale_t scale_mode(Scaling scaling) {
    return scaling == Scaling::Block1D   ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
           : scaling == Scaling::Block2D ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F
                                         : CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  }

  static cublasLtMatrixLayoutOpaque_t layout_of(const ConstView& view) {
    const cudaDataType_t type = view.dtype == DType::E4M3   ? CUDA_R_8F_E4M3
                                : view.dtype == DType::E5M2 ? CUDA_R_8F_E5M2
                                : view.dtype == DType::BF16 ? CUDA_R_16BF
                                : view.dtype == DType::F16  ? CUDA_R_16F
                                                            : CUDA_R_32F;
    cublasLtMatrixLayoutOpaque_t layout{};
    check(cublasLtMatrixLayoutInit(&layout, type, view.cols, view.rows, view.row_stride));
    return layout;
  }

  support::Buffer workspace_;
  std::unique_ptr<cublasLtContext, decltype(&cublasLtDestroy)> handle_{nullptr, cublasLtDestroy};
};

}  // namespace fuse8::example
