// What a launch choice asks about a call's views.
#pragma once

#include <algorithm>

#include "core/sources.hpp"
#include "cuda/kernels.hpp"

namespace fuse8::cuda {

inline std::int64_t pitch_of(const ConstView& view) {
  return view.rows > 1 ? view.row_stride * size_of(view.dtype) : 0;
}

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

// Whether each vector of a head turns as a whole, or not at all.
inline bool aligned(const Heads& heads, const Rotation& rotation) {
  return heads.size % kVec == 0 && rotation.width % (2 * kVec) == 0 &&
         all_aligned(rotation.cos, rotation.sin);
}

}  // namespace fuse8::cuda
