// Norm forward with a rowwise output and one scale, or none: the row kernel.
//
// Bytes  x is read once and z written once; a row stays in registers in between.
// Block  threadIdx.y is the row, and threadIdx.x has a group of lanes for each segment of it.
// Plan   At 3 bytes an element there is time for about 25 instructions, and a thread spends some 350 whatever
//        it holds. So it holds up to 48 values. The usual outputs have code with no branches, and for the
//        rest each choice is one branch around 16 values.
#include <algorithm>

#include "cuda/device/prefetch.cuh"
#include "cuda/device/row_stats.cuh"
#include "cuda/device/tensor_sink.cuh"
#include "cuda/device/weights.cuh"

namespace fuse8::cuda {
namespace {

template <VectorAccess Access, RowHold kHold, int kVectors>
class RowBlock {
 public:
  static constexpr int kRows = rows_held(kHold);

  __device__ __forceinline__ RowBlock(const NormRowsParams& params, unsigned first_row)
      : params_(params), in_(params.stats), row_(first_row + threadIdx.y) {
    first_piece_.locate(in_, row_, segment(), row_ < in_.rows);
  }

  // The rows of the block whose first is `first_row`. A thread takes a cache line, or two if it may hold
  // more.
  __device__ __forceinline__ void prefetch(const In& matrix, unsigned first_row) const {
    constexpr int kLines = !kStaysPacked && kVectors * sizeof(Vec) > kCacheLine ? 2 : 1;
    const std::int64_t row = first_row + threadIdx.y + thread_x() % kRows * blockDim.y;
#pragma unroll
    for (int n = 0; n < kLines; ++n) {
      const int offset = static_cast<int>(thread_x() / kRows + n * blockDim.x) * kCacheLine;
      prefetch_l2(matrix.data + row * matrix.pitch + offset,
                  row < in_.rows && offset < in_.cols * element_size<Access>(in_.dtype));
    }
  }

  // Returns the largest magnitude of this thread's results.
  __device__ __forceinline__ float run() {
    // A policy that is no constant costs three instructions for each load.
    in_.streams ? load(streaming()) : load(cache_policy(true));
    if (in_.residual.data != nullptr) add_residual();
    // There are no registers for it until the row is on its way out. An earlier block's prefetch costs 0.06.
    if (adds()) prefetch(params_.addend, row_ - threadIdx.y);

    const float scale = tensor_scale(params_.format, params_.target);
#pragma unroll
    for (int n = 0; n < kHeld && !kStaysPacked; ++n) decoded_[n] = Access::decode(in_.dtype, raw_[n]);
    const RowStats stats = row_stats(in_, measure());
    if (threadIdx.x < kRows && row(threadIdx.x) < in_.rows) store_stats(in_, row(threadIdx.x), stats);
    if (row_ == 0 && threadIdx.x == 0) write_scale_inv(params_.target, scale);

    if constexpr (kStaysPacked) {
      if (params_.is_usual) return write_usual(stats, scale);
    }
    return write_any(stats, scale);
  }

 private:
  static constexpr int kHeld = kRows * kVectors;
  // The vectors that are in FP32 at once on their way out. With more, a thread's registers would spill.
  static constexpr int kChunk = 2;
  static __device__ constexpr int end_of(int first) { return std::min(first + kChunk, kRows * kVectors); }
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

  __device__ __forceinline__ void load(CachePolicy policy) {
#pragma unroll
    for (int n = 0; n < kHeld; ++n) raw_[n] = piece(n).load(in_, in_.x, n % kVectors, policy);
  }

  __device__ __forceinline__ void add_residual() {
    constexpr int kAtOnce = Access::kRegisters > 4 ? 2 : kHeld == 4 ? 4 : 3;
#pragma unroll
    for (int first = 0; first < kHeld; first += kAtOnce) {
      typename Access::Raw terms[kAtOnce];
#pragma unroll
      for (int n = first; n < first + kAtOnce && n < kHeld; ++n)
        terms[n - first] = piece(n).load(in_, in_.residual, n % kVectors, streaming());
#pragma unroll
      for (int n = first; n < first + kAtOnce && n < kHeld; ++n)
        raw_[n] = piece(n).add(in_, n % kVectors, raw_[n], terms[n - first]);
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
        __shared__ Moments shared[most_segments(kMostVectors)];
        Moments* const of_row = shared + threadIdx.y * segments;
        if (threadIdx.x % 32 == 0) of_row[segment()] = own;
        __syncthreads();
        own = merge_segments<most_segments(kVectors) / Merger::kLanes>(of_row, segments);
      }
    }
    return own;
  }

  // Lane k has the statistics of the thread's row k % kRows.
  template <bool kCentered = true>
  __device__ __forceinline__ Vec normalized(int n, RowStats stats, const Affine& affine) {
    const auto of_row = [&](float own) { return kRows > 1 ? __shfl_sync(kAllLanes, own, n, kRows) : own; };
    const float mu = kCentered ? of_row(stats.mu) : 0.0F;
    const float rsigma = of_row(stats.rsigma);
    const Vec x = value(n);
    return make_vec(
        [&](int k) { return numerics::norm_output(x[k], mu, rsigma, affine.g[k], affine.beta[k]); });
  }

  __device__ __forceinline__ float write_usual(RowStats stats, float scale) {
    float amax = 0.0F;
    visit_centered(in_, [&](auto centered) {
      constexpr bool kCentered = decltype(centered)::value;
      const auto note = [&](const RowPiece& own, const Vec& y) {
        if (kRows == 1 || own.has(0)) amax = max_magnitude(amax, y);
      };
      const auto store = [&](const RowPiece& own, int v, const auto& words) {
        store_words<true>(own.lanes(), own.address(params_.target.rowwise, sizeof words / kVec, v), words,
                          own.count(v));
      };
      if (params_.target.rowwise.data == nullptr) {
        each_result<kCentered>(stats, [&](const RowPiece& own, int /*v*/, const Vec& y) { note(own, y); });
      } else if (params_.format.dtype == DType::E4M3) {
        each_result<kCentered>(stats, [&](const RowPiece& own, int v, const Vec& y) {
          store(own, v, scaled_fp8(DType::E4M3, y, scale));
          note(own, y);
        });
      } else if (!kCentered && adds()) {
        each_result<kCentered>(stats, [&](const RowPiece& own, int v, const Vec& y) {
          store(own, v, Access::encode(in_.dtype, plus_addend(own, v, y)));
        });
      } else {
        each_result<kCentered>(stats, [&](const RowPiece& own, int v, const Vec& y) {
          store(own, v, Access::encode(in_.dtype, y));
        });
      }
    });
    return amax;
  }

  template <bool kCentered, class Take>
  __device__ __forceinline__ void each_result(RowStats stats, Take&& take) {
    const Weights& weights = params_.weights;
    const RowPiece& first = first_piece_;
    // Adding -0 changes no bit. Beyond the row x is 0, so RMSNorm's result is 0 for any weight.
    const float centre = weights.mode == GammaMode::Plain ? -0.0F : 1.0F;
    Affine affine{};
#pragma unroll
    for (int n = 0; n < kHeld; ++n) {
      if (n < kVectors) {
        const int count = first.count(n);
        affine.g = load_weight<Access::kDtype, true>(weights.gamma, first.wide_col(n), count);
        if constexpr (kCentered) {
          affine.beta = load_weight<Access::kDtype, true>(weights.beta, first.wide_col(n), count);
        } else {
          affine.g = make_vec([&](int k) { return affine.g[k] + centre; });
        }
      }
      take(piece(n), n % kVectors, normalized<kCentered>(n, stats, affine));
    }
  }

  __device__ __forceinline__ float write_any(RowStats stats, float scale) {
    float amax = 0.0F;
    if (params_.target.rowwise.data == nullptr && params_.target.amax == nullptr) return amax;
    // Rows share their weights, and the thread's first row is there if any is.
    if constexpr (kRows > 1)
      shared_affine_ = load_affine<Access::kAligned>(params_.weights, piece(0).col(0), piece(0).count(0));
#pragma unroll
    for (int first = 0; first < kHeld; first += kChunk) {
      if constexpr (kRows == 1) first_piece_ = first_piece_.fresh();
      Values values;
      normalize(first, stats, values);
      if (adds()) {
#pragma unroll
        for (int n = first; n < end_of(first); ++n)
          values[n - first] = plus_addend(piece(n), n % kVectors, values[n - first]);
      }
      store(first, scale, values, amax);
    }
    return amax;
  }

  // The chunk that starts at this thread's vector number `first`.
  __device__ __forceinline__ void normalize(int first, RowStats stats, Values& values) {
    if constexpr (kRows > 1) {
#pragma unroll
      for (int n = first; n < end_of(first); ++n) values[n - first] = normalized(n, stats, shared_affine_);
    } else {
      visit_weights<Access::kAligned>(params_.weights, [&](auto&& load) {
#pragma unroll
        for (int v = first; v < end_of(first); ++v)
          values[v - first] = normalized(v, stats, load(piece(v).wide_col(v), piece(v).count(v)));
      });
    }
  }

  __device__ __forceinline__ bool adds() const { return Access::kAligned && params_.addend.data != nullptr; }
  __device__ __forceinline__ Vec plus_addend(const RowPiece& own, int v, const Vec& y) const {
    const Vec term = Access::decode(in_.dtype, own.load(in_, params_.addend, v, streaming()));
    return make_vec([&](int k) { return y[k] + term[k]; });
  }

  __device__ __forceinline__ void store(int first, float scale, const Values& values, float& amax) {
    const Out& z = params_.target.rowwise;
    const RowPiece pieces[kChunk] = {piece(first), piece(first + 1)};
    const auto store_all = [&](int size, auto&& encode) {
#pragma unroll
      for (int n = first; n < end_of(first); ++n) {
        const RowPiece& own = pieces[n - first];
        store_words<Access::kAligned>(own.lanes(), own.address(z, size, n % kVectors),
                                      encode(values[n - first]), own.count(n % kVectors));
      }
    };
    if (z.data != nullptr) visit_encoder(params_.format.dtype, scale, store_all);

    if (params_.target.amax == nullptr) return;
#pragma unroll
    for (int n = first; n < end_of(first); ++n) {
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

template <VectorAccess Access, RowHold kHold, int kVectors>
__global__ void __maxnreg__(row_registers(Access::kAligned, Access::kRegisters == 4, kHold, kVectors))
    norm_rows(const __grid_constant__ NormRowsParams params) {
  admit_successor();
  using Block = RowBlock<Access, kHold, kVectors>;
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

Kernel<NormRowsParams> norm_rows_kernel(Variant variant, RowHold hold, int vectors) {
  return visit_access(variant, [&]<class Access>(Access) {
    if (hold == RowHold::SeveralRows) return handle(norm_rows<Access, RowHold::SeveralRows, 1>);
    return visit_vectors(vectors, [&](auto room) {
      constexpr int kVectors = decltype(room)::value;
      return hold == RowHold::ShortRow ? handle(norm_rows<Access, RowHold::ShortRow, kVectors>)
                                       : handle(norm_rows<Access, RowHold::Segment, kVectors>);
    });
  });
}

}  // namespace fuse8::cuda
