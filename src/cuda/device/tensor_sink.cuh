// The sink for one scale per tensor, or none. It stores each row as it comes, or stages it if unaligned FP8.
#pragma once

#include "cuda/device/block_results.cuh"
#include "cuda/device/stage.cuh"

namespace fuse8::cuda {

// The dtype of an output that is known to be FP8, in a form that spares the compiler all other cases.
__device__ __forceinline__ DType fp8_type(const SinkFormat& format) {
  return format.dtype == DType::E4M3 ? DType::E4M3 : DType::E5M2;
}

__device__ __forceinline__ float tensor_scale(const SinkFormat& format, const SinkTarget& target) {
  if (format.scaling == Scaling::FromAmax) {
    return numerics::scale_from_amax(*target.amax, fp8_type(format), format.rule, numerics::kFloatMax);
  }
  return target.scale != nullptr ? *target.scale : 1.0F;
}

// For one thread of the launch.
__device__ __forceinline__ void write_scale_inv(const SinkTarget& target, float scale) {
#pragma unroll
  for (const ScaleMatrix& inverse : target.scale_inv) {
    if (inverse.data != nullptr) *static_cast<float*>(inverse.data) = __frcp_rn(scale);
  }
}

__device__ __forceinline__ Words<2> scaled_fp8(DType dtype, const Vec& x, float scale) {
  return pack<1>(dtype, make_vec([&](int k) { return x[k] * scale; }));
}

// Calls `body(element size, encode)`, where `encode` packs a vector in `dtype`. Only FP8 is scaled.
template <class Body>
__device__ __forceinline__ void visit_encoder(DType dtype, float scale, Body&& body) {
  if (dtype == DType::E4M3) {
    body(1, [&](const Vec& y) { return scaled_fp8(DType::E4M3, y, scale); });
  } else if (dtype == DType::BF16) {
    body(2, [](const Vec& y) { return pack<2>(DType::BF16, y); });
  } else if (dtype == DType::E5M2) {
    body(1, [&](const Vec& y) { return scaled_fp8(DType::E5M2, y, scale); });
  } else if (dtype == DType::F16) {
    body(2, [](const Vec& y) { return pack<2>(DType::F16, y); });
  } else {
    body(4, [](const Vec& y) { return pack<4>(DType::F32, y); });
  }
}

// Stores a thread's patch untransposed, or nothing if the matrix is left out.
template <bool kAligned>
class PatchWriter {
 public:
  __device__ __forceinline__ PatchWriter(const Tile& tile, const Out& out, int size)
      : out_(out),
        patch_(tile.patch_in(out, size)),
        cols_(tile.patch_cols()),
        rows_(out.data != nullptr && (!kAligned || cols_ > 0) ? tile.own_patch_rows() : 0) {}

  template <int N>
  __device__ __forceinline__ void store(int r, const Words<N>& row, std::int64_t offset = 0) const {
    if (!kAligned && out_.data == nullptr) return;
    store_words<kAligned>(kLanesAcross, patch_ + r * out_.pitch + offset, row,
                          r >= rows_ ? kNoRow
                          : kAligned ? kVec
                                     : cols_);
  }

 private:
  const Out& out_;
  char* patch_;
  int cols_;
  int rows_;
};

// Unaligned bytes have two stages: one for the columnwise data, and after it one for the rowwise.
__device__ __forceinline__ char* rowwise_stage(char* stages) { return stages + kTile * kTile; }

// With two halves, the target describes the left one, and the right one follows it.
template <bool kAligned, bool kFp8, int kHalves = 1>
class TensorSink {
 public:
  static __device__ __forceinline__ void write_header(const SinkFormat& format, const SinkTarget& target) {
    if (thread_x() == 0) write_scale_inv(target, tensor_scale(format, target));
  }

  __device__ __forceinline__ TensorSink(const SinkFormat& format, const SinkTarget& target, const Tile& tile)
      : format_(format),
        target_(target),
        tile_(tile),
        rowwise_(tile, target.rowwise, element_size()),
        scale_(kFp8 ? tensor_scale(format, target) : 1.0F) {}

  // `dtype` is the format's. `phase` is r % 4, and must be a constant.
  __device__ __forceinline__ void put(DType dtype, int r, int phase, const Vec& x, int half = 0) {
    amax_ = max_magnitude(amax_, x);
    const bool transposed = target_.columnwise.data != nullptr;
    const std::int64_t offset = half * target_.cols * element_size();
    if constexpr (kFp8) {
      const Words<2> bytes = scaled_fp8(dtype, x, scale_);
      if constexpr (kAligned) {
        rowwise_.store(r, bytes, offset);
      } else if (target_.rowwise.data != nullptr) {
        stage::put_line(rowwise_stage(stage_of(half)), r, bytes);
      }
      bytes_[half].put(stage_of(half), r, phase, bytes, transposed);
    } else if (dtype == DType::F32) {
      rowwise_.store(r, pack<4>(DType::F32, x), offset);
      if (transposed) stage::put_row(stage_of(half), r, pack<4>(DType::F32, x));
    } else {
      const Words<4> words = pack<2>(dtype, x);
      rowwise_.store(r, words, offset);
      if (transposed) stage::put_row(stage_of(half), r, words);
    }
  }
  __device__ __forceinline__ void put(DType dtype, int r, int phase, const VecPair& x) {
    put(dtype, r, phase, x.left, 0);
    put(dtype, r, phase, x.right, 1);
  }

  // It has a barrier. With a `running_amax`, this thread's goes there and is the caller's to commit.
  __device__ __forceinline__ void finish(float* running_amax) {
    if (running_amax != nullptr) {
      *running_amax = fmaxf(*running_amax, amax_);
    } else {
      BlockAmax::post(amax_);
    }
    __syncthreads();
    const Out& rows = target_.rowwise;
    const Out& columns = target_.columnwise;
#pragma unroll 1
    for (int half = 0; half < kHalves; ++half) {
      const std::int64_t col = half * target_.cols;
      if (kStagesRows && rows.data != nullptr) {
        stage::drain_shifted(
            stage::rows_of(rowwise_stage(stage_of(half)), tile_, {rows.data + col, rows.pitch}));
      }
      if (columns.data != nullptr) {
        stage::drain(stage::columns_of(stage_of(half), tile_,
                                       {columns.data + col * columns.pitch, columns.pitch}, element_size()));
      }
    }
    if (running_amax == nullptr) BlockAmax::commit(format_, target_);
  }

 private:
  static constexpr bool kStagesRows = kFp8 && !kAligned;

  __device__ __forceinline__ int element_size() const { return kFp8 ? 1 : size_of(format_.dtype); }
  __device__ __forceinline__ char* stage_of(int half) const {
    return dynamic_shared() + half * kTile * kTile * (kStagesRows ? 2 : element_size());
  }

  const SinkFormat& format_;
  const SinkTarget& target_;
  const Tile& tile_;
  PatchWriter<kAligned> rowwise_;
  float scale_;
  float amax_ = 0.0F;
  stage::ByteRows bytes_[kHalves]{};
};

}  // namespace fuse8::cuda
