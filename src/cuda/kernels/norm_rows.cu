// Norm forward with a rowwise output and one scale, or none: the row kernel.
//
// Bytes  x is read once and z written once; a row stays in registers in between.
// Block  threadIdx.y is the row, and threadIdx.x has a group of lanes for each segment of it.
// Plan   At 3 bytes an element there is time for about 25 instructions, and a thread spends some 350 whatever
//        it holds. So it holds up to 64 values, and each run-time choice is one branch around 16 of them.
#include "cuda/device/prefetch.cuh"
#include "cuda/device/row_stats.cuh"
#include "cuda/device/tensor_sink.cuh"
#include "cuda/device/weights.cuh"

namespace fuse8::cuda {
namespace {

template <VectorAccess Access, RowHold kHold>
class RowBlock {
 public:
  static constexpr int kRows = rows_held(kHold, Access::kRegisters == 4);

  __device__ __forceinline__ RowBlock(const NormRowsParams& params, unsigned first_row)
      : params_(params), in_(params.stats), row_(first_row + threadIdx.y) {
    first_piece_.locate(in_, row_, segment(), row_ < in_.rows);
  }

  // The rows of the block whose first is `first_row`. A row has at least a thread for each of its cache
  // lines.
  __device__ __forceinline__ void prefetch(const In& matrix, unsigned first_row) const {
    const std::int64_t row = first_row + threadIdx.y + thread_x() % kRows * blockDim.y;
    const int offset = static_cast<int>(thread_x() / kRows) * kCacheLine;
    prefetch_l2(matrix.data + row * matrix.pitch + offset,
                row < in_.rows && offset < in_.cols * element_size<Access>(in_.dtype));
  }

  // Returns the largest magnitude of this thread's results.
  __device__ __forceinline__ float run() {
#pragma unroll
    for (int n = 0; n < kHeld; ++n)
      raw_[n] = piece(n).load(in_, in_.x, n % kVectors, cache_policy(!in_.streams));
    if (in_.residual.data != nullptr) add_residual();
    // There are no registers for it until the row is on its way out.
    if (adds()) prefetch(params_.addend, row_ - threadIdx.y);

    const float scale = tensor_scale(params_.format, params_.target);
#pragma unroll
    for (int n = 0; n < kHeld && !kStaysPacked; ++n) decoded_[n] = Access::decode(in_.dtype, raw_[n]);
    const RowStats stats = row_stats(in_, measure());
    if (threadIdx.x < kRows && row(threadIdx.x) < in_.rows) store_stats(in_, row(threadIdx.x), stats);
    if (row_ == 0 && threadIdx.x == 0) write_scale_inv(params_.target, scale);

    float amax = 0.0F;
    if (params_.target.rowwise.data == nullptr && params_.target.amax == nullptr) return amax;
    // Rows share their weights, and the thread's first row is there if any is.
    if constexpr (kRows > 1)
      shared_affine_ = load_affine<Access::kAligned>(params_.weights, piece(0).col(0), piece(0).count(0));
#pragma unroll
    for (int first = 0; first < kHeld; first += kChunk) {
      if (!piece(first).in_geometry(first % kVectors)) break;
      if constexpr (kRows == 1) first_piece_ = first_piece_.fresh();
      Values values;
      normalize(first, stats, values);
      if (adds()) add(first, values);
      store(first, scale, values, amax);
    }
    return amax;
  }

 private:
  static constexpr int kVectors = kRows > 1 ? 1 : kVectorsHeld<Access>;
  static constexpr int kHeld = kRows * kVectors;
  // The vectors that are in FP32 at once on their way out. With more, a thread's registers would spill.
  static constexpr int kChunk = 2;
  using Values = Vec[kChunk];
  // Between the passes, rows wait packed if that takes fewer registers.
  static constexpr bool kStaysPacked = Access::kRegisters < kVec;

  __device__ __forceinline__ unsigned row(int n) const { return row_ + n * blockDim.y; }
  static __device__ __forceinline__ int segment() {
    return kHold == RowHold::Segment ? static_cast<int>(threadIdx.x / 32) : 0;
  }

  // `n` counts this thread's vectors. The places of several rows are worked out anew, to spare registers.
  using RowPiece = Piece<Access, kHold == RowHold::Segment ? 32 : 0, kVectors>;
  __device__ __forceinline__ RowPiece piece(int n) const {
    if (kRows == 1 || n == 0) return first_piece_;
    return first_piece_.in_row(in_, pinned(static_cast<int>(row_)) + n * blockDim.y);
  }
  __device__ __forceinline__ Vec value(int n) {
    if constexpr (kStaysPacked) {
      forget_origin(raw_[n]);
      return Access::decode(in_.dtype, raw_[n]);
    } else {
      return decoded_[n];
    }
  }

  __device__ __forceinline__ void add_residual() {
    constexpr int kAtOnce = 16 / Access::kRegisters;
#pragma unroll
    for (int first = 0; first < kHeld; first += kAtOnce) {
      typename Access::Raw terms[kAtOnce];
#pragma unroll
      for (int n = first; n < first + kAtOnce; ++n)
        terms[n - first] = piece(n).load(in_, in_.residual, n % kVectors, streaming());
#pragma unroll
      for (int n = first; n < first + kAtOnce; ++n) {
        if (piece(n).in_geometry(n % kVectors))
          raw_[n] = piece(n).add(in_, n % kVectors, raw_[n], terms[n - first]);
      }
    }
  }

  // Lane k gets the moments of the thread's row k % kRows.
  __device__ __forceinline__ Moments measure() {
    Moments own;
    visit_centered(in_, [&](auto centered) {
      constexpr bool kCentered = decltype(centered)::value;
      const auto x = [&](int n) { return value(n); };
      if constexpr (kRows > 1) {
        own = first_piece_.template moments_by_lane<kCentered, kRows>(x);
      } else {
        own = first_piece_.template moments<kCentered>(x);
      }
    });
    if constexpr (kHold == RowHold::Segment) {
      const unsigned segments = in_.geometry.segments.value;
      if (segments > 1) {
        __shared__ Moments shared[kMostRowThreads / 32];
        Moments* const of_row = shared + threadIdx.y * segments;
        if (threadIdx.x % 32 == 0) of_row[segment()] = own;
        __syncthreads();
        own = merge_segments(of_row, segments);
      }
    }
    return own;
  }

  // The chunk that starts at this thread's vector number `first`.
  __device__ __forceinline__ void normalize(int first, RowStats stats, Values& values) {
    const auto apply = [&](int n, RowStats row, const Affine& affine) {
      const Vec x = value(n);
      values[n - first] = make_vec([&](int k) {
        return numerics::norm_output(x[k], row.mu, row.rsigma, affine.g[k], affine.beta[k]);
      });
    };
    if constexpr (kRows > 1) {
#pragma unroll
      for (int n = first; n < first + kChunk; ++n) {
        apply(n, {__shfl_sync(kAllLanes, stats.mu, n, kRows), __shfl_sync(kAllLanes, stats.rsigma, n, kRows)},
              shared_affine_);
      }
    } else {
      visit_weights<Access::kAligned>(params_.weights, [&](auto&& load) {
#pragma unroll
        for (int v = first; v < first + kChunk; ++v)
          apply(v, stats, load(piece(v).wide_col(v), piece(v).count(v)));
      });
    }
  }

  __device__ __forceinline__ bool adds() const { return Access::kAligned && params_.addend.data != nullptr; }
  __device__ __forceinline__ void add(int first, Values& values) {
#pragma unroll
    for (int n = first; n < first + kChunk; ++n) {
      const Vec term =
          Access::decode(in_.dtype, piece(n).load(in_, params_.addend, n % kVectors, streaming()));
      values[n - first] = make_vec([&](int k) { return values[n - first][k] + term[k]; });
    }
  }

  __device__ __forceinline__ void store(int first, float scale, const Values& values, float& amax) {
    const Out& z = params_.target.rowwise;
    const RowPiece pieces[kChunk] = {piece(first), piece(first + 1)};
    const auto store_all = [&](int size, auto&& encode) {
#pragma unroll
      for (int n = first; n < first + kChunk; ++n) {
        const RowPiece& own = pieces[n - first];
        store_words<Access::kAligned>(own.lanes(), own.address(z, size, n % kVectors),
                                      encode(values[n - first]), own.count(n % kVectors));
      }
    };
    if (z.data != nullptr) visit_encoder(params_.format.dtype, scale, store_all);

    if (params_.target.amax == nullptr) return;
#pragma unroll
    for (int n = first; n < first + kChunk; ++n) {
      if (kRows == 1 || pieces[n - first].has(0)) amax = max_magnitude(amax, values[n - first]);
    }
  }

  const NormRowsParams& params_;
  const StatsParams& in_;
  unsigned row_;
  RowPiece first_piece_;
  typename Access::Raw raw_[kHeld];
  Vec decoded_[kHeld];
  Affine shared_affine_;
};

template <VectorAccess Access, RowHold kHold>
__global__ void __maxnreg__(row_registers(Access::kAligned))
    norm_rows(const __grid_constant__ NormRowsParams params) {
  admit_successor();
  using Block = RowBlock<Access, kHold>;
  Block block(params, blockIdx.x * blockDim.y * Block::kRows);
  prefetch_as_planned(params.start.prefetch, blockIdx.x, [&](unsigned index) {
    const unsigned first_row = index * blockDim.y * Block::kRows;
    block.prefetch(params.stats.x, first_row);
    if (params.stats.residual.data != nullptr) block.prefetch(params.stats.residual, first_row);
  });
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
    if (hold == RowHold::SeveralRows) return handle(norm_rows<Access, RowHold::SeveralRows>);
    if (hold == RowHold::ShortRow) return handle(norm_rows<Access, RowHold::ShortRow>);
    return handle(norm_rows<Access, RowHold::Segment>);
  });
}

}  // namespace fuse8::cuda
