// The sink for block scalings. It sees the tile twice:
//   1. `measure`: each thread leaves the maxima of its 8 rows and 8 columns in shared memory.
//   2. `choose_scales`: one thread for each row and one for each column turns 16 of those into scales.
//   3. `store`: each value is cast twice, with its row's scale and with its column's.
// The scalings differ in step 2 alone.
#pragma once

#include "cuda/device/tensor_sink.cuh"

namespace fuse8::cuda {

template <bool kAligned>
class BlockSink {
 public:
  // Zeroes the padding of F32 scales. MXFP8's padding lies within the tiles, which write it.
  static __device__ __noinline__ void write_header(const SinkFormat& format, const SinkTarget& target) {
    if (numerics::is_mx(format.scaling)) return;
#pragma unroll 1
    for (int d = 0; d < 2; ++d) {
      const ScaleMatrix& matrix = target.scale_inv[d];
      if (matrix.data == nullptr) continue;
      auto* scales = static_cast<float*>(matrix.data);
      const numerics::Extent used =
          numerics::used_scales(format.scaling, Direction(d), {target.rows, target.cols});
#pragma unroll 1
      for (std::int64_t i = thread_x(); i < matrix.rows; i += kTileThreads) {
#pragma unroll 1
        for (std::int64_t j = i < used.rows ? used.cols : 0; j < matrix.cols; ++j)
          scales[i * matrix.cols + j] = 0.0F;
      }
    }
  }

  __device__ __forceinline__ BlockSink(const SinkFormat& format, const SinkTarget& target, const Tile& tile)
      : format_(format), target_(target), tile_(tile) {}

  // `r` must be a constant, as it indexes registers.
  __device__ __forceinline__ void measure(int r, const Vec& x) {
    row_max_[r % 4] = max_magnitude(0.0F, x);
#pragma unroll
    for (int k = 0; k < kVec; ++k) columns_[k] = numerics::max_magnitude(columns_[k], x[k]);
    if (r % 4 == 3) {
      store4(&shared().maxima[0][patch_x()][patch_y() * kPatchRows + r - 3], row_max_);
    }
  }

  // It has two barriers.
  __device__ __forceinline__ void choose_scales() {
    Shared& memory = shared();
    store4(&memory.maxima[1][patch_y()][patch_x() * kVec], columns_.v);
    store4(&memory.maxima[1][patch_y()][patch_x() * kVec + 4], columns_.v + 4);
    if (format_.scaling == Scaling::Block2D || target_.amax != nullptr) {
      BlockAmax::post(max_magnitude(0.0F, columns_));
    }
    prefetch_seams();
    __syncthreads();
    const bool rowwise = warp_uniform(thread_x()) < kTile;
    if ((rowwise ? target_.scale_inv[0].data : target_.scale_inv[1].data) != nullptr) {
      scale_line(rowwise ? Direction::Rowwise : Direction::Columnwise, thread_x() % kTile);
    }
    __syncthreads();
  }

  // `row(r)` gives the values again. The directions go one after the other, to spare registers.
  template <class Row>
  __device__ __forceinline__ void store(Row&& row) const {
    const bool mx = numerics::is_mx(format_.scaling);
    // Calls `put(r, codes)` for each row, multiplied by `scale(r, k)`.
    const auto cast = [&](auto&& scale, auto&& put) {
      const auto as = [&](DType dtype) {
#pragma unroll
        for (int r = 0; r < kPatchRows; ++r) {
          const Vec x = row(r);
          put(r, pack<1>(dtype, make_vec([&](int k) { return x[k] * scale(r, k); })));
        }
      };
      if constexpr (kAligned) {
        format_.dtype == DType::E4M3 ? as(DType::E4M3) : as(DType::E5M2);
      } else {
        as(format_.dtype);
      }
    };
    const auto cast_into = [&](const Out& out, char* stage, auto&& scale) {
      if constexpr (kAligned) {
        const PatchWriter<true> writer(tile_, out, 1);
        cast(scale, [&](int r, const Words<2>& codes) { writer.store(r, codes); });
      } else {
        cast(scale, [&](int r, const Words<2>& codes) { stage::put_line(stage, r, codes); });
      }
    };
    if (target_.rowwise.data != nullptr) {
      const float* of_rows = &shared().multipliers[0][mx ? patch_x() / 4 : 0][patch_y() * kPatchRows];
      cast_into(target_.rowwise, rowwise_stage(dynamic_shared()),
                [&](int r, int /*k*/) { return of_rows[r]; });
    }
    if (target_.columnwise.data == nullptr) return;
    const float* of_columns = &shared().multipliers[1][mx ? patch_y() / 4 : 0][patch_x() * kVec];
    const Vec columns = make_vec([&](int k) { return of_columns[k]; });
    const auto by_column = [&](int /*r*/, int k) { return columns[k]; };
    if (mx) {
      cast_into(target_.columnwise, dynamic_shared(), by_column);
    } else {
      stage::ByteRows bytes;
      cast(by_column, [&](int r, const Words<2>& codes) { bytes.put(dynamic_shared(), r, r % 4, codes); });
    }
  }

  // It commits its own amax, which `choose_scales` has posted.
  __device__ __forceinline__ void finish(float* /*running_amax*/) {
    if (transposed() || !kAligned) __syncthreads();
    if (transposed()) stage::drain(stage::columns_of(dynamic_shared(), tile_, target_.columnwise, 1));
    if constexpr (!kAligned) {
#pragma unroll 1
      for (int d = 0; d < (transposed() ? 1 : 2); ++d) {
        const Out& out = d == 0 ? target_.rowwise : target_.columnwise;
        if (out.data == nullptr) continue;
        stage::drain_shifted(
            stage::rows_of(d == 0 ? rowwise_stage(dynamic_shared()) : dynamic_shared(), tile_, out));
      }
    }
    BlockAmax::commit(format_, target_);
  }

 private:
  static constexpr int kQuarters = 4;  // MXFP8 blocks along one line of a tile.

  // The first index is the Direction, and the last is the line.
  struct alignas(16) Shared {
    float maxima[2][kLanesAcross][kTile + 4];  // Padded, so that patch columns land on different banks.
    float multipliers[2][kQuarters][kTile];
  };

  static __device__ __forceinline__ Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  static __device__ __forceinline__ void store4(float* to, const float* from) {
    *reinterpret_cast<float4*>(to) = {from[0], from[1], from[2], from[3]};
  }

  __device__ __forceinline__ bool transposed() const {
    return target_.columnwise.data != nullptr && !numerics::is_mx(format_.scaling);
  }

  // Where their pitch is no multiple of a sector, transposed lines share one with the tile below. L2 takes
  // such a write faster if it has the cache line, which gains 0.03 to 0.07.
  __device__ __forceinline__ void prefetch_seams() const {
    const Out& out = target_.columnwise;
    if (!kAligned || out.pitch % 32 == 0 || !transposed()) return;
    const int line = thread_x();
    const char* const seam = out.data + (tile_.col0() + line) * out.pitch + tile_.row0() + kTile;
    prefetch_l2(
        seam, line < tile_.cols && tile_.row0() + kTile < target_.rows && SectorSplit::to_sector(seam) != 0);
  }

  __device__ __forceinline__ void scale_line(Direction direction, int line) const {
    const bool rowwise = direction == Direction::Rowwise;
    const int d = rowwise ? 0 : 1;
    Shared& memory = shared();
    float amax[kQuarters];
#pragma unroll
    for (int q = 0; q < kQuarters; ++q) {
      const auto of = [&](int patch) { return memory.maxima[d][4 * q + patch][line]; };
      amax[q] = fmaxf(fmaxf(of(0), of(1)), fmaxf(of(2), of(3)));
    }

    const ScaleMatrix& matrix = rowwise ? target_.scale_inv[0] : target_.scale_inv[1];
    const numerics::Extent shape{matrix.rows, matrix.cols};
    const std::int64_t global_line = (rowwise ? tile_.row0() : tile_.col0()) + line;
    const std::int64_t along = rowwise ? tile_.x : tile_.y;
    const bool inside = line < (rowwise ? tile_.rows : tile_.cols);

    // All of the block waits for this, so each scaling gets a copy with no choices left in it.
    const auto scale_as = [&](Scaling scaling, float largest, bool writes) {
      const float scale = numerics::scale_from_amax(largest, fp8_type(format_), format_.rule, format_.cap);
      memory.multipliers[d][0][line] = scale;
      const std::int64_t at =
          numerics::ScaleLayout{scaling, direction, false}.offset(shape, global_line, along);
      if (writes) static_cast<float*>(matrix.data)[at] = __frcp_rn(scale);
    };
    if (format_.scaling == Scaling::Block1D) {
      return scale_as(Scaling::Block1D, fmaxf(fmaxf(amax[0], amax[1]), fmaxf(amax[2], amax[3])), inside);
    }
    if (format_.scaling == Scaling::Block2D) return scale_as(Scaling::Block2D, BlockAmax::read(), line == 0);

    const numerics::ScaleLayout layout{Scaling::MXFP8, direction, format_.swizzled};
    // A warp has 32 neighbouring lines, which is one side of a square block. A reduction instruction under a
    // condition would hold a register throughout the kernel.
#pragma unroll 1
    for (int distance = format_.scaling == Scaling::MXFP8_2D ? 16 : 0; distance > 0; distance /= 2) {
#pragma unroll
      for (float& x : amax) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, distance));
    }
    if (format_.intermediate != DType::F32) {
      // Rounding is monotonic, so this is the maximum of the rounded values.
      const Vec exact{amax[0], amax[1], amax[2], amax[3]};
      const Vec rounded =
          format_.intermediate == DType::BF16 ? round_to(DType::BF16, exact) : round_to(DType::F16, exact);
#pragma unroll
      for (int q = 0; q < kQuarters; ++q) amax[q] = rounded[q];
    }
    std::uint32_t codes = 0;
#pragma unroll
    for (int q = 0; q < kQuarters; ++q) {
      const std::uint32_t code =
          numerics::e8m0_from_amax(inside ? amax[q] : 0.0F, fp8_type(format_), format_.rule);
      memory.multipliers[d][q][line] = numerics::e8m0_multiplier(code);
      codes |= code << (8 * q);
    }
    auto* to = static_cast<std::uint8_t*>(matrix.data) + layout.offset(shape, global_line, along * kQuarters);
    const std::int64_t step = rowwise || format_.swizzled ? 1 : shape.cols;
    if (step == 1 && reinterpret_cast<std::uintptr_t>(to) % 4 == 0) {
      *reinterpret_cast<std::uint32_t*>(to) = codes;
    } else {
#pragma unroll
      for (int q = 0; q < kQuarters; ++q) to[q * step] = static_cast<std::uint8_t>(codes >> (8 * q));
    }
  }

  const SinkFormat& format_;
  const SinkTarget& target_;
  const Tile& tile_;

  float row_max_[4];
  Vec columns_{};  // Their maxima.
};

}  // namespace fuse8::cuda
