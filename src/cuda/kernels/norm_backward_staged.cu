// Norm backward for rows of one dtype whose column sums fit a block's registers.
//
// Bytes  x, dz and add are read once and dx is written once.
// Plan   One block for each SM walks over batches of rows. A thread keeps the same columns throughout, so
//        their dgamma and dbeta stay in its registers. Those leave little room for a batch, so both passes
//        read it from shared memory while the next one comes into L2, which beats a second place in shared
//        memory. A warp reads back only what it copied itself, so that needs no barrier.
// Order  Each block leaves one row of partial sums, and the reduction kernel adds them in a fixed order.
//        Adding those of two blocks in a cluster first costs more than it saves, by up to 0.03.
#include "cuda/device/prefetch.cuh"
#include "cuda/device/row_grad.cuh"
#include "cuda/device/staged_run.cuh"

namespace fuse8::cuda {
namespace {

enum Matrix { kX, kDz, kAdd };

// A wide row takes more than half of a block's threads. RMSNorm loses up to 0.1 at some widths as WholeWarps.
constexpr Teams teams_of(DType dtype, Staging staging, bool centered) {
  if (staging == wide_staging(dtype)) return Teams::One;
  return staging.lanes == 32 && centered ? Teams::WholeWarps : Teams::Any;
}

// One group of lanes' part of the batches. `row` is always the team's first in a batch.
template <DType kType, int kStaging, bool kAligned, Teams kTeams>
class StagedRows {
  using Access = std::conditional_t<kAligned, Packed<kType>, AnyAlignment>;

 public:
  static constexpr int kLanes = stagings(kType)[kStaging].lanes;
  static constexpr int kRows = stagings(kType)[kStaging].rows;
  static constexpr int kVectors = stagings(kType)[kStaging].vectors;

  __device__ __forceinline__ StagedRows(const NormBackwardParams& params, const Team<kLanes, kTeams>& team)
      : params_(params), team_(team) {}

  // Whole warps split a row evenly, and so may each take fewer vectors than there is room for. A wide row has
  // too many warps for that.
  __device__ __forceinline__ int held() const {
    return kLanes == 32 && kTeams != Teams::One ? params_.held : kVectors;
  }
  __device__ __forceinline__ bool holds(int v) const { return v == 0 || v < held(); }

  __device__ __forceinline__ bool has_add() const { return params_.add.data != nullptr; }
  // The place of this group's batch, and the end of all the block's.
  __device__ __forceinline__ char* batch() const { return batch_of(team_.thread() / kLanes); }
  __device__ __forceinline__ char* end() const { return batch_of(blockDim.x * team_.per_block() / kLanes); }

  // Teams take neighbouring rows, so that narrow ones still load contiguous memory.
  __device__ __forceinline__ std::int64_t nth(std::int64_t row, int i) const {
    return row + i * team_.per_block();
  }

  // The matrices from `first` to `last`. A lane asks for one cache line.
  __device__ __forceinline__ void prefetch(std::int64_t row, Matrix first, Matrix last = kAdd) const {
    static_assert(kVectors * kVec * size_of(kType) <= kCacheLine);
    each_run(row, [&](Matrix which, int, const char* from, int count) {
      const int offset = kCacheLine * Run{}.lane();
      if (which >= first && which <= last) prefetch_l2(from + offset, offset < count * size_of(kType));
    });
  }

  // What lies outside the matrix arrives as zeros, and then adds nothing to any sum. The statistics come this
  // way too: as loads they would have to wait in registers, which are all taken.
  __device__ __forceinline__ void fetch(char* batch, std::int64_t row, bool centered) const {
    const int i = Run{}.lane() / 2;
    const bool mean = Run{}.lane() % 2 == 0;
    if (i < kRows && (centered || !mean)) {
      copy_async(reinterpret_cast<float*>(batch) + Run{}.lane(),
                 (mean ? params_.mu : params_.rsigma) + nth(row, i), nth(row, i) < params_.rows);
    }
    each_run(row, [&](Matrix which, int n, const char* from, int count) {
      Run{}.fetch(batch + layout().offset(which, n), kType, from, count, input(which).end,
                  cache_policy(!params_.streams));
    });
    commit_copies();
  }

  static __device__ __forceinline__ RowStats read_stats(const char* batch, int i, bool centered) {
    const RowStats& stats = reinterpret_cast<const RowStats*>(batch)[i];
    return {centered ? stats.mu : 0.0F, stats.rsigma};
  }

  __device__ __forceinline__ Vec read(const char* batch, Matrix which, std::int64_t row, int i, int v) const {
    return Access::decode(kType,
                          Run{}.read(batch + layout().offset(which, i), kType, start(which, nth(row, i)), v));
  }

 private:
  using Run = StagedRun<Access, kLanes, kVectors>;
  static __device__ constexpr StagedBatch layout() { return {kType, {kLanes, kRows, kVectors}, kAligned}; }
  __device__ __forceinline__ int run_cols() const { return held() * kLanes * kVec; }

  // Of this group's run. Working it out each time keeps the addresses that follow from it out of the
  // registers.
  __device__ __forceinline__ int first_col() const {
    return kLanes == 32 ? static_cast<int>(thread_x() / kLanes) * run_cols() : 0;
  }
  __device__ __forceinline__ char* batch_of(unsigned group) const {
    return dynamic_shared() + group * layout().bytes(has_add());
  }

  __device__ __forceinline__ const In& input(Matrix which) const {
    return which == kX ? params_.x : which == kDz ? params_.dz : params_.add;
  }
  __device__ __forceinline__ const char* start(Matrix which, std::int64_t row) const {
    const In& matrix = input(which);
    return matrix.data + row * matrix.pitch + first_col() * size_of(kType);
  }

  // Calls `visit(matrix, i, address, elements in the run)`.
  template <class Visit>
  __device__ __forceinline__ void each_run(std::int64_t row, Visit&& visit) const {
#pragma unroll
    for (const Matrix which : {kX, kDz, kAdd}) {
      if (which == kAdd && !has_add()) break;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        visit(which, i, start(which, nth(row, i)),
              nth(row, i) < params_.rows ? min(params_.cols - first_col(), run_cols()) : 0);
      }
    }
  }

  const NormBackwardParams& params_;
  const Team<kLanes, kTeams>& team_;
};

// `kStaging` is a place in `stagings`.
template <DType kType, int kStaging, bool kAligned, bool kCentered>
__global__ void __maxnreg__(staged_registers(stagings(kType)[kStaging], kAligned, kCentered))
    norm_backward_staged(const __grid_constant__ NormBackwardParams params) {
  constexpr Teams kTeams = teams_of(kType, stagings(kType)[kStaging], kCentered);
  using Rows = StagedRows<kType, kStaging, kAligned, kTeams>;
  constexpr int kLanes = Rows::kLanes;
  constexpr int kRows = Rows::kRows;
  constexpr int kVectors = Rows::kVectors;
  // Prefetching the next batch only once this one is here gains up to 0.08. 16-bit LayerNorm is short of
  // instruction slots, so it uses the wait to prefetch x.
  constexpr bool kPrefetchesEarly = kCentered && kType != DType::F32;
  admit_successor();
  Team<kLanes, kTeams> team;
  const Rows rows(params, team);
  const auto col = [&](int v) { return team.col(v, rows.held()); };
  const auto has = [&](int v) { return rows.holds(v) && col(v) < params.cols; };
  const int first_vector = col(0) / kVec;
  const auto gamma = ColumnFloats::planar(reinterpret_cast<float4*>(rows.end()), team.size * kVectors);
  // The same in all of a warp, whose lanes store together.
  const auto in_row = [&](int v) {
    return v == 0 || (rows.holds(v) && col(v) - team.rank % 32 * kVec < params.cols);
  };

  const unsigned batch_rows = team.per_block() * kRows;
  const unsigned stride = gridDim.x * batch_rows;
  std::int64_t row = blockIdx.x * batch_rows + team.index;
  rows.prefetch(row, kX);
  if (!await_predecessor(params.noop)) return;
  rows.fetch(rows.batch(), row, kCentered);
  if (team.index == 0) {
    visit_weights<kAligned>(gamma_only(params.weights), [&](auto&& load) {
      Vec g[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) g[v] = load(col(v), params.cols - col(v)).g;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (rows.holds(v)) gamma.set(first_vector + kLanes * v, g[v]);
      }
    });
  }
  __syncthreads();

  Vec column_sums[2][kVectors] = {};
// All teams take the same number of turns: two may share a warp, and racecheck expects it of their barriers.
#pragma unroll 1
  for (; row < params.rows + team.index; row += stride) {
    char* const batch = rows.batch();
    if (kPrefetchesEarly) rows.prefetch(row + stride, kX, kX);
    wait_for_copies();
    __syncwarp();
    rows.prefetch(row + stride, kPrefetchesEarly ? kDz : kX);
    RowStats stats[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) stats[i] = rows.read_stats(batch, i, kCentered);

    float sums[kCentered ? 2 * kRows : kRows] = {};
    float unused = 0.0F;
    const auto sum_d = [&](int i) -> float& { return kCentered ? sums[kCentered ? kRows + i : 0] : unused; };
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (!has(v)) continue;
      const Vec g = gamma.get(first_vector + kLanes * v);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        accumulate(stats[i], rows.read(batch, kX, row, i, v), rows.read(batch, kDz, row, i, v), g, sum_d(i),
                   sums[i], column_sums[0][v], column_sums[1][v]);
      }
    }
    team.sum(sums);
    __syncwarp();  // Also makes the second pass read again, which leaves the registers to the column sums.

#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const RowMeans means{kCentered ? sum_d(i) * params.inverse_cols : 0.0F, sums[i] * params.inverse_cols};
      char* const dx_row =
          params.dx.data + rows.nth(row, i) * params.dx.pitch + first_vector * kVec * size_of(kType);
      const int count = rows.nth(row, i) < params.rows ? params.cols - first_vector * kVec : kNoRow;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (!in_row(v)) continue;
        Vec dx = input_grad(stats[i], means, rows.read(batch, kX, row, i, v),
                            rows.read(batch, kDz, row, i, v), gamma.get(first_vector + kLanes * v));
        if (rows.has_add()) dx = dx + rows.read(batch, kAdd, row, i, v);
        store_floats<kAligned>(kLanes, kType, dx_row + v * kLanes * kVec * size_of(kType), dx,
                               count - v * kLanes * kVec);
      }
    }
    __syncwarp();
    rows.fetch(batch, row + stride, kCentered);
  }

  auto* const stage = reinterpret_cast<float4*>(dynamic_shared());
  wait_for_copies();
  const int vectors = vectors_in(params.cols);
#pragma unroll
  for (int which = 0; which < (kCentered ? 2 : 1); ++which) {
    if (params.partials[which] == nullptr) continue;
    if (kLanes == 32 && team.per_block() == 1) {
      auto* const partials = reinterpret_cast<char*>(block_partials(params, which).data);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        store_floats<true>(32, DType::F32, partials + col(v) * sizeof(float), column_sums[which][v],
                           int{has(v)}, cache_policy(true));
      }
      continue;
    }
    __syncthreads();
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (!has(v)) continue;
      ColumnFloats::planar(stage + team.index * 2 * vectors, vectors)
          .set(first_vector + kLanes * v, column_sums[which][v]);
    }
    __syncthreads();
    write_partials(params, which, stage, team.per_block(), 2 * vectors);
  }
}

template <DType kType, bool kCentered, int kStaging = 0>
Kernel<NormBackwardParams> staged_of_type(Staging staging, bool aligned) {
  constexpr Staging kOwn = stagings(kType)[kStaging];
  if constexpr (kOwn != wide_staging(kType)) {
    if (staging != kOwn) return staged_of_type<kType, kCentered, kStaging + 1>(staging, aligned);
  }
  if constexpr (can_stage({kType, false}, kOwn)) {
    if (!aligned) return handle(norm_backward_staged<kType, kStaging, false, kCentered>);
  }
  // Rows of so few F32 vectors always come several at a time.
  if constexpr (kOwn == Staging{8, 1, 2}) {
    return {};
  } else {
    return handle(norm_backward_staged<kType, kStaging, true, kCentered>);
  }
}

template <bool kCentered>
Kernel<NormBackwardParams> staged_of_kind(Variant variant, Staging staging) {
  if (variant.dtype == DType::BF16) return staged_of_type<DType::BF16, kCentered>(staging, variant.aligned);
  return variant.dtype == DType::F16 ? staged_of_type<DType::F16, kCentered>(staging, variant.aligned)
                                     : staged_of_type<DType::F32, kCentered>(staging, variant.aligned);
}

}  // namespace

Kernel<NormBackwardParams> staged_backward_kernel(Variant variant, Staging staging, bool centered) {
  return centered ? staged_of_kind<true>(variant, staging) : staged_of_kind<false>(variant, staging);
}

}  // namespace fuse8::cuda
