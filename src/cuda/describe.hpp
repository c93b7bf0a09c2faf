// From the API's views to the kernels' arguments.
#pragma once

#include <algorithm>

#include "core/sources.hpp"
#include "cuda/kernels.hpp"
#include "cuda/runtime.hpp"
#include "cuda/tuning.hpp"
#include "numerics/formats.hpp"

namespace fuse8::cuda {

inline std::int64_t pitch_of(const ConstView& view) {
  return view.rows > 1 ? view.row_stride * size_of(view.dtype) : 0;
}

inline In to_in(const ConstView& view) {
  const auto* data = static_cast<const char*>(view.data);
  if (data == nullptr || view.rows == 0) return {};
  return {data, pitch_of(view), data + (view.rows - 1) * pitch_of(view) + view.cols * size_of(view.dtype)};
}

inline Out to_out(const View& view) { return {static_cast<char*>(view.data), pitch_of(view)}; }

// Whether every vector is whole and aligned. True of a view that is left out.
inline bool aligned(const ConstView& view) {
  const std::uintptr_t access = std::min(kVec * size_of(view.dtype), 16);
  return view.cols % kVec == 0 &&
         ((reinterpret_cast<std::uintptr_t>(view.data) | pitch_of(view)) & (access - 1)) == 0;
}

template <class... Views>
bool all_aligned(const Views&... views) {
  return (aligned(views) && ...);
}

// Transposed data may have any alignment in every kernel.
inline bool aligned(const Output& out) {
  return aligned(out.rowwise) && (!numerics::is_mx(out.scaling) || aligned(out.columnwise));
}

inline bool is_transposed(const Output& out) {
  return out.columnwise.present() && !numerics::is_mx(out.scaling);
}

// An output with no data takes the FP8 kernels, which are the leanest.
inline DType dtype_of(const Output& out) {
  return out.rowwise.present()      ? out.rowwise.dtype
         : out.columnwise.present() ? out.columnwise.dtype
                                    : DType::E4M3;
}

inline SinkKind sink_of(const Output& out) {
  if (numerics::is_blockwise(out.scaling)) return SinkKind::Block;
  return is_fp8(dtype_of(out)) ? SinkKind::Fp8 : SinkKind::Floats;
}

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

// Whether each vector of a head turns as a whole, or not at all.
inline bool aligned(const Heads& heads, const Rotation& rotation) {
  return heads.size % kVec == 0 && rotation.width % (2 * kVec) == 0 &&
         all_aligned(rotation.cos, rotation.sin);
}

// Overlapping tiles read their shared rows twice, so nothing may be written in place: only FP8 from wider
// elements is sure not to be. Unaligned kernels have no instructions to spare for it.
inline int tile_step(const Output& out, DType input, bool is_aligned) {
  if (!is_aligned || !is_transposed(out) || sink_of(out) != SinkKind::Fp8 || is_fp8(input)) return kTile;
  return tuning::tile_step(out.columnwise.cols, pitch_of(out.columnwise), 1);
}

inline TileGrid to_grid(numerics::Extent matrix, int step) {
  if (matrix.rows == 0 || matrix.cols == 0) return {1, Divisor(1), kTile};
  return {static_cast<std::uint32_t>(numerics::ceil_div(matrix.rows, step)),
          Divisor(static_cast<std::uint32_t>(numerics::ceil_div(matrix.cols, kTile))), step};
}

inline std::int64_t tile_count_of(const TileGrid& grid) {
  return std::int64_t{grid.down} * grid.across.value;
}

inline std::int64_t tile_bytes(DType dtype) { return std::int64_t{kTile} * kTile * size_of(dtype); }

inline int shift_bytes(int threads, bool is_aligned) { return is_aligned ? 0 : threads * kShiftBytes; }

// The launch of a kernel that stages `staged_size` bytes for each element of a tile.
inline Shape tile_shape(std::int64_t blocks, int staged_size, bool is_aligned) {
  return {blocks, kTileThreads, kTile * kTile * staged_size + shift_bytes(kTileThreads, is_aligned)};
}

// Transposed data is staged, and so are unaligned bytes in either direction.
inline int staged_size(const Output& out, bool is_aligned) {
  if (!is_aligned && has_data(out) && sink_of(out) != SinkKind::Floats) return 2;
  return is_transposed(out) ? size_of(out.columnwise.dtype) : 0;
}

}  // namespace fuse8::cuda
