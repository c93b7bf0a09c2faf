// A run is a stretch of one row. These move runs between views and FP32 buffers on the stack.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <type_traits>

#include "cpu/dispatch.hpp"

namespace fuse8::cpu {

// Long enough to stream from memory, and short enough for three FP32 runs to stay in L1.
inline constexpr Index kLongestRun = 2048;

// Calls body(col, count) for each run of a row. The cuts depend on the width alone, and so sums over runs do.
template <Index kLength = kLongestRun, class Body>
void for_each_run(Index cols, const Body& body) {
  for (Index col = 0; col < cols; col += kLength) body(col, std::min(kLength, cols - col));
}

template <class Void>
auto* address(const BasicView<Void>& view, Index row, Index col) {
  using Char = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return static_cast<Char*>(view.data) + (row * view.row_stride + col) * size_of(view.dtype);
}

// An element of an F32 view.
template <class Void>
auto& float_at(const BasicView<Void>& view, Index row, Index col) {
  using Float = std::conditional_t<std::is_const_v<Void>, const float, float>;
  return static_cast<Float*>(view.data)[row * view.row_stride + col];
}

// The hardware follows a run once it has begun, but not the jump to the next row, which is usually a jump
// to another page.
inline void prefetch_below(const ConstView& view, Index row, Index col, Index count) {
  constexpr Index kRowsAhead = 4;
  constexpr Index kMostBytes = 512;
  constexpr Index kCacheLine = 64;
  if (row + kRowsAhead >= view.rows) return;
  const char* start = address(view, row + kRowsAhead, col);
  const Index bytes = std::min(count * size_of(view.dtype), kMostBytes);
  for (Index offset = 0; offset < bytes; offset += kCacheLine) __builtin_prefetch(start + offset);
}

// Past the last row it is that row again.
inline Upcoming::Run upcoming_run(const ConstView& view, Index row, Index col) {
  return {address(view, std::min(row, view.rows - 1), col), size_of(view.dtype)};
}

inline void load_run(const ConstView& view, Index row, Index col, Index count, float* values) {
  prefetch_below(view, row, col, count);
  kernels().widen(view.dtype, address(view, row, col), values, count);
}

// Only FP8 is scaled.
inline void store_run(const View& view, Index row, Index col, Index count, const float* values,
                      float scale = 1.0F) {
  kernels().narrow(view.dtype, values, scale, address(view, row, col), count);
}

// Keeps the bits of a whole row.
inline void copy_row(const ConstView& from, Index from_row, const View& to, Index to_row) {
  prefetch_below(from, from_row, 0, from.cols);
  const Index bytes = from.cols * size_of(from.dtype);
  std::memcpy(address(to, to_row, 0), address(from, from_row, 0), static_cast<std::size_t>(bytes));
}

inline void load_gamma(const ConstView& gamma, GammaMode mode, Index col, Index count, float* values) {
  load_run(gamma, 0, col, count, values);
  kernels().apply_gamma_mode(mode, gamma.dtype, values, count);
}

// RMSNorm has no `mu`.
inline RowStatistics load_statistics(const ConstView& mu, const ConstView& rsigma, Index row) {
  return {mu.present() ? float_at(mu, 0, row) : 0.0F, float_at(rsigma, 0, row)};
}

}  // namespace fuse8::cpu
