// From the API's views to the kernels' arguments.
#pragma once

#include <algorithm>

#include "cuda/policy/call.hpp"
#include "cuda/runtime.hpp"
#include "numerics/formats.hpp"

namespace fuse8::cuda {

inline In to_in(const ConstView& view) {
  const auto* data = static_cast<const char*>(view.data);
  if (data == nullptr || view.rows == 0) return {};
  return {data, pitch_of(view), data + (view.rows - 1) * pitch_of(view) + view.cols * size_of(view.dtype)};
}

inline Out to_out(const View& view) { return {static_cast<char*>(view.data), pitch_of(view)}; }

template <class AnyScales>
ScaleMatrix to_matrix(const AnyScales& scales) {
  return {const_cast<void*>(static_cast<const void*>(scales.data)), static_cast<std::int32_t>(scales.rows),
          static_cast<std::int32_t>(scales.cols)};
}

inline SinkTarget to_target(const Output& out, numerics::Extent matrix) {
  return {matrix.rows,
          matrix.cols,
          to_out(out.rowwise),
          to_out(out.columnwise),
          out.scale,
          out.amax,
          {to_matrix(out.rowwise_scale_inv), to_matrix(out.columnwise_scale_inv)}};
}

inline SinkFormat to_format(const Output& out, DType cap_dtype) {
  return {.dtype = dtype_of(out),
          .scaling = out.scaling,
          .swizzled = out.swizzled,
          .intermediate = DType::F32,
          .amax_dtype = DType::F32,
          .rule = out.rule,
          .cap = numerics::largest_finite(cap_dtype)};
}

// A norm's amax is that of the values as stored, unless they are FP8.
inline DType norm_amax_dtype(const Output& out) { return is_fp8(dtype_of(out)) ? DType::F32 : dtype_of(out); }

inline Weights to_weights(const ConstView& gamma, const ConstView& beta, GammaMode mode) {
  return {to_in(gamma), to_in(beta), gamma.dtype, mode};
}

inline Turning to_turning(const Heads& heads, const Rotation& rotation) {
  return {heads,
          Divisor(static_cast<std::uint32_t>(heads.size)),
          numerics::pairs_of(rotation),
          to_in(rotation.cos),
          to_in(rotation.sin),
          rotation.cos.dtype,
          Divisor(static_cast<std::uint32_t>(std::max<std::int64_t>(rotation.cos.rows, 1)))};
}

}  // namespace fuse8::cuda
