// Norm forward with a rowwise output and one scale, or none: the row kernel.
//
// Bytes  x is read once and z written once; a row stays in registers in between.
// Block  threadIdx.y is the row, and threadIdx.x has a group of lanes for each one or two segments of it.
// Plan   At 3 bytes an element there is time for about 25 instructions, so each run-time choice is one
//        branch around 16 of a thread's values.
#include <algorithm>

#include "cuda/device/prefetch.cuh"
#include "cuda/device/row_stats.cuh"
#include "cuda/device/tensor_sink.cuh"
#include "cuda/device/weights.cuh"

namespace fuse8::cuda {
namespace {

// A thread has `kRows` rows, or `kSpans` segments of one row.
template <VectorAccess Access, class Shape, int kRows, int kSpans>
class RowBlock {
  static_assert(kRows == 1 || kSpans == 1);
  static constexpr int kPieces = kRows * kSpans;
  static constexpr int kVectors = Shape::kVectors;
  // The vectors that are in FP32 at once on their way out. With all of them, a thread's registers would
  // spill.
  static constexpr int kChunk = kRows > 1 ? 4 : 2;
  static __device__ constexpr int end_of(int first) { return std::min(first + kChunk, kPieces * kVectors); }
  using Values = Vec[kChunk];
  // Between the two passes, rows wait packed if that takes fewer registers.
  static constexpr bool kStaysPacked = Access::kRegisters < kVec;

 public:
  __device__ __forceinline__ RowBlock(const NormRowsParams& params, unsigned first_row)
      : params_(params), in_(params.stats), row_(first_row + threadIdx.y) {
#pragma unroll
    for (int n = 0; n < kPieces; ++n) pieces_[n].locate(in_, row(n), segment(n), row(n) < in_.rows);
  }

  // A row has at least a thread for each of its cache lines.
  static __device__ __forceinline__ void prefetch(const StatsParams& in, unsigned first_row) {
    const std::int64_t row = first_row + threadIdx.y + thread_x() % kRows * blockDim.y;
    const int offset = static_cast<int>(thread_x() / kRows) * kCacheLine;
    const bool wanted = row < in.rows && offset < in.cols * element_size<Access>(in.dtype);
    prefetch_l2(in.x.data + row * in.x.pitch + offset, wanted);
    if (in.residual.data != nullptr) prefetch_l2(in.residual.data + row * in.residual.pitch + offset, wanted);
  }

  // Returns the largest magnitude of this thread's results.
  __device__ __forceinline__ float run() {
    load_pieces(in_, pieces_, params_.read_again);
    if (adds()) prefetch_addend();

    const float scale = tensor_scale(params_.format, params_.target);
#pragma unroll
    for (int n = 0; n < kPieces && !kStaysPacked; ++n) pieces_[n].decode(in_, decoded_[n]);
    const RowStats stats = row_stats(in_, measure());
    if (threadIdx.x < kRows && row(threadIdx.x) < in_.rows) store_stats(in_, row(threadIdx.x), stats);
    if (row_ == 0 && threadIdx.x == 0) write_scale_inv(params_.target, scale);

    float amax = 0.0F;
    if (params_.target.rowwise.data == nullptr && params_.target.amax == nullptr) return amax;
#pragma unroll
    for (int first = 0; first < kPieces * kVectors; first += kChunk) {
      Values values;
      normalize(first, stats, values);
      if (adds()) add(first, values);
      amax = fmaxf(amax, store(first, scale, values));
    }
    return amax;
  }

 private:
  __device__ __forceinline__ unsigned row(int n) const { return row_ + n % kRows * blockDim.y; }
  __device__ __forceinline__ int segment(int n) const {
    return Shape::kLanes == 32 ? static_cast<int>((threadIdx.x + n * blockDim.x) / 32) : 0;
  }

  // Lane k gets the moments of the thread's row k % kRows.
  __device__ __forceinline__ Moments measure() {
    Moments moments[kSpans];
    visit_centered(in_, [&](auto centered) {
      constexpr bool kCentered = decltype(centered)::value;
#pragma unroll
      for (int n = kPieces - 1; n >= 0; --n) {
        if constexpr (kStaysPacked) pieces_[n].decode(in_, decoded_[n]);
        if constexpr (kRows == 1) moments[n] = pieces_[n].template moments<kCentered>(decoded_[n]);
      }
      if constexpr (kRows > 1) moments[0] = pieces_[0].template moments_by_lane<kCentered>(decoded_);
    });
    if constexpr (std::is_same_v<Shape, Segment>) {
      if (in_.segments.value > 1) moments[0] = merge(moments);
    }
    return moments[0];
  }

  __device__ __forceinline__ Moments merge(const Moments (&own)[kPieces]) const {
    __shared__ Moments shared[kSpans * kMostRowThreads / 32];
    Moments* const of_row = shared + threadIdx.y * (kSpans * blockDim.x / 32);
#pragma unroll
    for (int n = 0; n < kPieces; ++n) {
      if (threadIdx.x % 32 == 0) of_row[segment(n)] = own[n];
    }
    __syncthreads();
    return merge_segments<kSpans>(of_row, in_.segments.value);
  }

  // The chunk that starts at this thread's vector number `first`.
  __device__ __forceinline__ void normalize(int first, RowStats stats, Values& values) const {
    visit_weights<Access::kAligned>(params_.weights, [&](auto&& load) {
      Affine affine;
#pragma unroll
      for (int n = first; n < end_of(first); ++n) {
        // Rows share their weights, and the thread's first row is there if any is.
        const auto& piece = pieces_[kRows > 1 ? 0 : n / kVectors];
        const int v = n % kVectors;
        if (kRows == 1 || n == first)
          affine = load(std::int64_t{piece.col(0)} + v * Shape::kStep, piece.count(v));
        const auto of_row = [&](float own) {
          return kRows > 1 ? __shfl_sync(kAllLanes, own, n / kVectors, Shape::kLanes) : own;
        };
        const RowStats row{of_row(stats.mu), of_row(stats.rsigma)};
        auto raw = pieces_[n / kVectors].raw[v];
        if constexpr (kStaysPacked) forget_origin(raw);
        const Vec x = kStaysPacked ? Access::decode(in_.dtype, raw) : decoded_[n / kVectors][v];
        values[n - first] = make_vec([&](int k) {
          return numerics::norm_output(x[k], row.mu, row.rsigma, affine.g[k], affine.beta[k]);
        });
      }
    });
  }

  __device__ __forceinline__ bool adds() const { return Access::kAligned && params_.addend.data != nullptr; }
  __device__ __forceinline__ Place addend_at(int n) const {
    const auto& piece = pieces_[n / kVectors];
    return {piece.address(params_.addend, element_size<Access>(in_.dtype), n % kVectors),
            piece.count(n % kVectors)};
  }

  // There are no registers for it until the row is on its way out.
  __device__ __forceinline__ void prefetch_addend() const {
#pragma unroll
    for (int n = 0; n < kPieces * kVectors; ++n) prefetch_l2(addend_at(n).p, addend_at(n).count > 0);
  }

  __device__ __forceinline__ void add(int first, Values& values) const {
#pragma unroll
    for (int n = first; n < end_of(first); ++n) {
      const Vec term = Access::decode(in_.dtype, Access::load(in_.dtype, addend_at(n), streaming()));
      values[n - first] = make_vec([&](int k) { return values[n - first][k] + term[k]; });
    }
  }

  __device__ __forceinline__ float store(int first, float scale, const Values& values) const {
    const Out& z = params_.target.rowwise;
    const auto store_all = [&](int size, auto&& encode) {
#pragma unroll
      for (int n = first; n < end_of(first); ++n) {
        const auto& piece = pieces_[n / kVectors];
        store_words<Access::kAligned, Shape::kLanes>(piece.address(z, size, n % kVectors),
                                                     encode(values[n - first]), piece.count(n % kVectors));
      }
    };
    if (z.data != nullptr) visit_encoder(params_.format.dtype, scale, store_all);

    float amax = 0.0F;
    if (params_.target.amax == nullptr) return amax;
#pragma unroll
    for (int n = first; n < end_of(first); ++n) {
      if (kRows == 1 || pieces_[n / kVectors].has(0)) amax = max_magnitude(amax, values[n - first]);
    }
    return amax;
  }

  const NormRowsParams& params_;
  const StatsParams& in_;
  unsigned row_;
  Piece<Access, Shape> pieces_[kPieces];
  Vec decoded_[kPieces][kVectors];
};

// F32 rows spill at 64 registers, which costs them about 0.1.
template <VectorAccess Access, class Shape, int kRows, int kSpans>
__global__ void __maxnreg__(kSpans > 1 || Access::kRegisters > 4 ? 80
                            : Shape::kVectors == 3               ? 56
                                                                 : 64)
    norm_rows(const __grid_constant__ NormRowsParams params) {
  admit_successor();
  using Block = RowBlock<Access, Shape, kRows, kSpans>;
  Block block(params, blockIdx.x * blockDim.y * kRows);
  prefetch_as_planned(params.start.prefetch, blockIdx.x,
                      [&](unsigned index) { Block::prefetch(params.stats, index * blockDim.y * kRows); });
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
    if (hold == RowHold::ThreeVectors) return handle(norm_rows<Access, ShortSegment, 1, 1>);
    if (hold == RowHold::OneSegment) return handle(norm_rows<Access, Segment, 1, 1>);
    if constexpr (Access::kRegisters == 4) {
      return handle(norm_rows<Access, Segment, 1, 2>);
    } else {
      return Kernel<NormRowsParams>{};  // Two segments of these would not fit in registers.
    }
  });
}

}  // namespace fuse8::cuda
