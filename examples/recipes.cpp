// A fused gradient into block scales, and current scaling in two phases. It needs no GPU.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "fuse8/fuse8.hpp"

using namespace fuse8;

namespace {

constexpr std::int64_t kRows = 40;
constexpr std::int64_t kHalf = 96;

void swiglu_gradient(const ConstView& grad, const ConstView& x, const View& dx, const View& dx_t,
                     const View& decoded) {
  const std::int64_t h = grad.cols;
  const ScaleShape r = scale_shape(Scaling::Block1D, Direction::Rowwise, x.rows, 2 * h);
  const ScaleShape c = scale_shape(Scaling::Block1D, Direction::Columnwise, x.rows, 2 * h);
  std::vector<float> row_scales(r.rows * r.cols), column_scales(c.rows * c.cols);
  const Output out{.rowwise = dx,
                   .columnwise = dx_t,
                   .scaling = Scaling::Block1D,
                   .rowwise_scale_inv = {row_scales.data(), r.rows, r.cols},
                   .columnwise_scale_inv = {column_scales.data(), c.rows, c.cols}};
  quantize(GatedGrad{Activation::Silu, grad, x.columns(0, h), x.columns(h, h)}, out);
  dequantize(out, decoded);
}

// Stands for a collective, in which another rank has the larger amax.
void all_reduce_max(float* amax) { *amax = std::max(*amax, 896.0F); }

float shared_scale_inv(const ConstView& x, const View& q) {
  float amax = 0, scale_inv = 0;
  compute_amax(Values{x}, &amax);
  all_reduce_max(&amax);  // Your own.
  quantize(Values{x},
           {.rowwise = q, .scaling = Scaling::FromAmax, .amax = &amax, .rowwise_scale_inv = {&scale_inv}});
  return scale_inv;
}

}  // namespace

int main() {
  const Device cpu = Device::cpu();
  const std::vector<float> ones(kRows * 2 * kHalf, 1.0F);
  std::vector<float> decoded(ones.size());
  std::vector<std::uint8_t> codes(ones.size()), codes_t(ones.size());
  const ConstView x{ones.data(), DType::F32, kRows, 2 * kHalf, cpu};
  const View q{codes.data(), DType::E4M3, kRows, 2 * kHalf, cpu};

  swiglu_gradient(x.columns(0, kHalf), x, q, {codes_t.data(), DType::E4M3, 2 * kHalf, kRows, cpu},
                  {decoded.data(), DType::F32, kRows, 2 * kHalf, cpu});
  const float scale_inv = shared_scale_inv(x, q);

  // SiLU's slope and value at 1. Each is the largest of its block, which FP8 keeps exactly.
  const bool right = std::abs(decoded.front() - 0.927671F) < 1e-5F &&
                     std::abs(decoded.back() - 0.731059F) < 1e-5F && scale_inv == 2;
  std::printf("dx %.4f ... %.4f, shared scale_inv %g: %s\n", decoded.front(), decoded.back(), scale_inv,
              right ? "ok" : "WRONG");
  return right ? 0 : 1;
}
