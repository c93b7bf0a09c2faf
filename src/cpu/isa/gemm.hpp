// A patch of an F32 GEMM, as dot products of rows. The order of each sum depends on the depth alone.
#pragma once

#include "cpu/kernels.hpp"

namespace fuse8::cpu::FUSE8_ISA {

#ifdef __AVX2__
inline constexpr int kGemmLanes = 8;
#else
inline constexpr int kGemmLanes = 4;
#endif
using GemmVector = float __attribute__((vector_size(kGemmLanes * sizeof(float)), aligned(alignof(float))));

// 4 x 2 sums and their operands fill the sixteen vector registers. Rows past the end repeat the last one.
inline void gemm(FloatRows a, FloatRows b, Index depth, float* out, Index out_stride) {
  constexpr int kDown = 4;
  constexpr int kAcross = 2;
  const auto row = [](FloatRows rows, Index k) {
    return reinterpret_cast<const GemmVector*>(rows.data +
                                               (k < rows.count ? k : rows.count - 1) * rows.stride);
  };
  for (Index top = 0; top < a.count; top += kDown) {
    for (Index left = 0; left < b.count; left += kAcross) {
      const GemmVector* of_a[kDown] = {row(a, top), row(a, top + 1), row(a, top + 2), row(a, top + 3)};
      const GemmVector* of_b[kAcross] = {row(b, left), row(b, left + 1)};
      GemmVector sums[kDown][kAcross] = {};
      for (Index k = 0; k < depth / kGemmLanes; ++k) {
        for (int i = 0; i < kDown; ++i) {
          for (int j = 0; j < kAcross; ++j) sums[i][j] += of_a[i][k] * of_b[j][k];
        }
      }
      for (int i = 0; i < kDown; ++i) {
        for (int j = 0; j < kAcross; ++j) {
          float sum = 0.0F;
          for (int lane = 0; lane < kGemmLanes; ++lane) sum += sums[i][j][lane];
          if (top + i < a.count && left + j < b.count) out[(top + i) * out_stride + left + j] = sum;
        }
      }
    }
  }
}

}  // namespace fuse8::cpu::FUSE8_ISA
