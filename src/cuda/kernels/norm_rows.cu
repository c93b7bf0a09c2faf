// Norm forward with a rowwise output and one scale, or none: the row kernel.
//
// Bytes  x is read once and z written once; a row stays in registers in between.
// Block  threadIdx.y is the row, and threadIdx.x has a group of lanes for each one or two segments of it.
// Plan   At 3 bytes an element there is time for about 25 instructions, so each run-time choice is one
//        branch around all of a thread's 32 values.
#include "cuda/device/row_stats.cuh"
#include "cuda/device/tensor_sink.cuh"
#include "cuda/device/weights.cuh"

namespace fuse8::cuda {
namespace {

// A thread has `kRows` rows, or `kSpans` segments of one row.
template <class Access, class Shape, int kRows, int kSpans>
class RowBlock {
  static_assert(kRows == 1 || kSpans == 1);
  static constexpr int kPieces = kRows * kSpans;
  static constexpr int kVectors = Shape::kVectors;
  using Values = Vec[kRows][kVectors];

 public:
  __device__ __forceinline__ RowBlock(const NormRowsParams& params, unsigned first_row)
      : params_(params), in_(params.stats), row_(first_row + threadIdx.y) {
#pragma unroll
    for (int n = 0; n < kPieces; ++n) pieces_[n].locate(in_, row(n), segment(n), row(n) < in_.rows);
  }

  // The weights too: a short launch has nothing else to hide their latency behind.
  __device__ __forceinline__ void prefetch() const {
#pragma unroll
    for (const auto& piece : pieces_) {
      piece.prefetch(in_, in_.x);
      if (in_.residual.data != nullptr) piece.prefetch(in_, in_.residual);
    }
    if (blockIdx.x != 0) return;
    const Weights& weights = params_.weights;
#pragma unroll 1
    for (int offset = thread_in_block() * 32; offset < in_.cols * size_of(weights.dtype);
         offset += blockDim.x * blockDim.y * 32) {
      prefetch_l2(weights.gamma.data + offset);
      if (weights.beta.data != nullptr) prefetch_l2(weights.beta.data + offset);
    }
  }

  // Returns the largest magnitude of this thread's results.
  __device__ __forceinline__ float run() {
    load_pieces(in_, pieces_, params_.read_again);
    const float scale = tensor_scale(params_.format, params_.target);
    Values values;
    Moments moments[kPieces];
    visit_centered(in_, [&](auto centered) {
#pragma unroll
      for (int n = kPieces - 1; n >= 0; --n) {
        pieces_[n].decode(in_, values[n % kRows]);
        moments[n] = pieces_[n].template moments<decltype(centered)::value>(values[n % kRows]);
      }
    });
    if constexpr (Shape::kLanes == 32) {
      if (in_.segments.value > 1) moments[0] = merge(moments);
    }
    RowStats stats[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      stats[i] = row_stats(in_, moments[i]);
      if (threadIdx.x == 0 && row(i) < in_.rows) store_stats(in_, row(i), stats[i]);
    }

    float amax = 0.0F;
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      if (span > 0) {
#pragma unroll
        for (auto& raw : pieces_[span].raw) forget_origin(raw);
        pieces_[span].decode(in_, values[0]);
      }
      normalize(span, stats, values);
      amax = fmaxf(amax, store(span, scale, values));
    }
    if (row_ == 0 && threadIdx.x == 0) write_scale_inv(params_.target, scale);
    return amax;
  }

 private:
  __device__ __forceinline__ unsigned row(int n) const { return row_ + n % kRows * blockDim.y; }
  __device__ __forceinline__ int segment(int n) const {
    return Shape::kLanes == 32 ? static_cast<int>((threadIdx.x + n * blockDim.x) / 32) : 0;
  }

  __device__ __forceinline__ Moments merge(const Moments (&own)[kPieces]) const {
    __shared__ Moments shared[kSpans * kMostRowThreads / 32];
    Moments* const of_row = shared + threadIdx.y * (kSpans * blockDim.x / 32);
#pragma unroll
    for (int n = 0; n < kPieces; ++n) {
      if (threadIdx.x % 32 == 0) of_row[segment(n)] = own[n];
    }
    __syncthreads();
    const float pivot = of_row[0].pivot;
    Merger merger;
#pragma unroll
    for (int n = 0; n < kSpans; ++n) {
      const unsigned k = n * Merger::kLanes + threadIdx.x % Merger::kLanes;
      if (k < in_.segments.value) merger.add(pivot, of_row[k]);
    }
    return merger.total(pivot);
  }

  __device__ __forceinline__ void normalize(int span, const RowStats (&stats)[kRows], Values& values) const {
    const auto& piece = pieces_[span];
    visit_weights<Access::kAligned>(params_.weights, [&](auto&& load) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const Affine affine = load(std::int64_t{piece.col(0)} + v * Shape::kStep, piece.count(v));
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          values[i][v] = make_vec([&](int k) {
            return numerics::norm_output(values[i][v][k], stats[i].mu, stats[i].rsigma, affine.g[k],
                                         affine.beta[k]);
          });
        }
      }
    });
  }

  __device__ __forceinline__ float store(int span, float scale, const Values& values) const {
    const Out& z = params_.target.rowwise;
    const auto store_all = [&](int size, auto&& encode) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          const auto& piece = pieces_[span + i];
          store_words<Access::kAligned, Shape::kLanes>(piece.address(z, size, v), encode(values[i][v]),
                                                       piece.count(v));
        }
      }
    };
    const DType dtype = z.data != nullptr ? params_.format.dtype : DType::Byte;
    if (dtype == DType::E4M3)
      store_all(1, [&](const Vec& y) { return scaled_fp8(DType::E4M3, y, scale); });
    else if (dtype == DType::BF16)
      store_all(2, [](const Vec& y) { return pack<2>(DType::BF16, y); });
    else if (dtype == DType::E5M2)
      store_all(1, [&](const Vec& y) { return scaled_fp8(DType::E5M2, y, scale); });
    else if (dtype == DType::F16)
      store_all(2, [](const Vec& y) { return pack<2>(DType::F16, y); });
    else if (dtype == DType::F32)
      store_all(4, [](const Vec& y) { return pack<4>(DType::F32, y); });

    float amax = 0.0F;
    if (params_.target.amax == nullptr) return amax;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float of_vectors[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) of_vectors[v] = max_magnitude(0.0F, values[i][v]);
#pragma unroll
      for (const float part : of_vectors) amax = i == 0 || pieces_[i].has(0) ? fmaxf(amax, part) : amax;
    }
    return amax;
  }

  const NormRowsParams& params_;
  const StatsParams& in_;
  unsigned row_;
  Piece<Access, Shape> pieces_[kPieces];
};

template <class Access, class Shape, int kRows, int kSpans>
__global__ void __maxnreg__(!Access::kAligned || kSpans > 1 ? 96 : 64)
    norm_rows(const __grid_constant__ NormRowsParams params) {
  admit_successor();
  RowBlock<Access, Shape, kRows, kSpans> block(params, blockIdx.x * blockDim.y * kRows);
  if (blockIdx.x < params.start.early_blocks) block.prefetch();
  if (!await_predecessor(params.start.noop)) return;
  const float amax = block.run();
  if (params.target.amax == nullptr) return;
  BlockAmax::post(amax);
  __syncthreads();
  BlockAmax::commit(params.format, params.target);
}

}  // namespace

Kernel<NormRowsParams> norm_rows_kernel(Variant variant, RowHold hold) {
  return visit_access(variant, [&]<class Access>(Access) {
    if (hold == RowHold::FourTinyRows) return handle(norm_rows<Access, TinyRow, 4, 1>);
    if (hold == RowHold::OneShortRow) return handle(norm_rows<Access, ShortRow, 1, 1>);
    if (hold == RowHold::OneSegment) return handle(norm_rows<Access, Segment, 1, 1>);
    if constexpr (Access::kRegisters == 4) {
      return handle(norm_rows<Access, Segment, 1, 2>);
    } else {
      return Kernel<NormRowsParams>{};  // Two segments of these would not fit in registers.
    }
  });
}

}  // namespace fuse8::cuda
