// Norm backward for aligned rows of one dtype whose column sums fit a block's registers.
//
// Bytes  x, dz and add are read once and dx is written once.
// Plan   One block for each SM walks over batches of rows. A thread keeps the same columns throughout, so
//        their dgamma and dbeta stay in its registers. Those leave little room for the batch, so
//        cp.async puts it in shared memory, and the next is fetched while this one is computed. A thread
//        reads back only what it copied itself, so that needs no barrier.
// Order  Each block leaves one row of partial sums, and the reduction kernel adds them in a fixed order.
#include "cuda/device/row_grad.cuh"

namespace fuse8::cuda {
namespace {

// A batch of rows on its way through shared memory. Each thread has slots of its own.
template <DType kType, int kRows, int kVectors>
class StagedRows {
 public:
  using Raw = typename Packed<kType>::Raw;
  static constexpr int kStep = 32 * kVec * size_of(kType);  // Bytes between a thread's vectors.
  enum Matrix { kX, kDz, kAdd };

  __device__ __forceinline__ StagedRows(const NormBackwardParams& params, const Team& team, uint4* memory)
      : params_(params), team_(team), slots_(memory + thread_in_block()) {}

  // Teams take neighbouring rows, so that narrow ones still load contiguous memory. `row` is the team's
  // first.
  __device__ __forceinline__ std::int64_t nth(std::int64_t row, int i) const {
    return row + i * team_.per_block();
  }

  // Calls `visit(i, v, address, wanted)` for each of this thread's vectors.
  template <class Visit>
  __device__ __forceinline__ void each_vector(const In& matrix, std::int64_t row, Visit&& visit) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const char* from = matrix.data + nth(row, i) * matrix.pitch;
      const int cols = nth(row, i) < params_.rows ? params_.cols : 0;
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        visit(i, v, from + team_.col(0, kVectors) * size_of(kType) + v * kStep,
              team_.col(v, kVectors) < cols);
    }
  }

  __device__ __forceinline__ void prefetch(const In& matrix, std::int64_t row) const {
    each_vector(matrix, row, [](int, int, const char* at, bool wanted) { prefetch_l2(at, wanted); });
  }

  // What lies outside the matrix arrives as zeros, and then adds nothing to any sum.
  __device__ __forceinline__ void fetch(Matrix which, const In& matrix, std::int64_t row) const {
    each_vector(matrix, row, [&](int i, int v, const char* at, bool wanted) {
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        copy_async(slot(which, i, v, part), at + 16 * part, wanted, streaming());
    });
  }

  // Through shared memory too: as loads they would have to wait in registers, which are all taken.
  __device__ __forceinline__ void fetch_stats(std::int64_t row, bool centered) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const bool wanted = nth(row, i) < params_.rows;
      if (centered) copy_async(&stats_slot(i).mu, params_.mu + nth(row, i), wanted);
      copy_async(&stats_slot(i).rsigma, params_.rsigma + nth(row, i), wanted);
    }
  }

  __device__ __forceinline__ RowStats read_stats(int i, bool centered) const {
    return {centered ? stats_slot(i).mu : 0.0F, stats_slot(i).rsigma};
  }

  __device__ __forceinline__ Raw read(Matrix which, int i, int v) const {
    Raw raw;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint4 words = *slot(which, i, v, part);
      raw.w[4 * part] = words.x;
      raw.w[4 * part + 1] = words.y;
      raw.w[4 * part + 2] = words.z;
      raw.w[4 * part + 3] = words.w;
    }
    return raw;
  }

 private:
  static constexpr int kParts = size_of(kType) / 2;

  __device__ __forceinline__ uint4* slot(Matrix which, int i, int v, int part) const {
    return slots_ + (((which * kRows + i) * kVectors + v) * kParts + part) * kStagedThreads;
  }

  static __device__ __forceinline__ RowStats& stats_slot(int i) {
    __shared__ RowStats slots[kRows][kStagedThreads];
    return slots[i][thread_in_block()];
  }

  const NormBackwardParams& params_;
  const Team& team_;
  uint4* slots_;
};

// A narrow batch moves on to registers, which frees its slots for the next at once. Of a wider one both
// passes read the slots while the next waits in L2, which leaves the registers to the column sums.
template <DType kType, int kRows, int kVectors, bool kCentered>
__global__ void __maxnreg__(kCentered&& kVectors > 1 ? 128 : 104)
    norm_backward_staged(const __grid_constant__ NormBackwardParams params) {
  using Rows = StagedRows<kType, kRows, kVectors>;
  constexpr bool kHolds = kVectors == 1;
  admit_successor();
  Team team;
  const int first_vector = team.col(0, kVectors) / kVec;
  const bool has_add = params.add.data != nullptr;
  auto* const stage = reinterpret_cast<float4*>(dynamic_shared());
  constexpr int kMatrixSlots = kRows * kVectors * size_of(kType) / 2 * kStagedThreads;
  const auto gamma = ColumnFloats::planar(stage + (has_add ? 3 : 2) * kMatrixSlots, team.size * kVectors);
  const Rows rows(params, team, reinterpret_cast<uint4*>(stage));
  const auto fetch_inputs = [&](std::int64_t row) {
    rows.fetch(Rows::kX, params.x, row);
    rows.fetch(Rows::kDz, params.dz, row);
    rows.fetch_stats(row, kCentered);
    commit_copies();
  };
  const auto fetch_add = [&](std::int64_t row) {
    if (has_add) rows.fetch(Rows::kAdd, params.add, row);
    commit_copies();
  };

  const unsigned batch_rows = blockDim.y * kRows;
  const unsigned stride = gridDim.x * batch_rows;
  std::int64_t row = blockIdx.x * batch_rows + team.index;
  rows.prefetch(params.x, row);
  rows.prefetch(params.dz, row);
  if (has_add) rows.prefetch(params.add, row);
  if (!await_predecessor(params.noop)) return;
  fetch_inputs(row);
  fetch_add(row);
  if (team.index == 0) {
    visit_weights<true>(gamma_only(params.weights), [&](auto&& load) {
      Vec g[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        g[v] = load(team.col(v, kVectors), params.cols - team.col(v, kVectors)).g;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) gamma.set(first_vector + 32 * v, g[v]);
    });
  }
  __syncthreads();

  Vec column_sums[2][kVectors] = {};
#pragma unroll 1
  for (; row < params.rows + team.index; row += stride) {
    typename Rows::Raw held[2][kRows][kVectors];
    RowStats stats[kRows];
    if constexpr (!kHolds) {
      rows.prefetch(params.x, row + stride);
      rows.prefetch(params.dz, row + stride);
    }
    wait_for_copies<1>();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      stats[i] = rows.read_stats(i, kCentered);
#pragma unroll
      for (int v = 0; kHolds && v < kVectors; ++v) {
        held[Rows::kX][i][v] = rows.read(Rows::kX, i, v);
        held[Rows::kDz][i][v] = rows.read(Rows::kDz, i, v);
      }
    }
    if constexpr (kHolds) fetch_inputs(row + stride);
    const auto input = [&](typename Rows::Matrix which, int i, int v) {
      if constexpr (!kHolds) return unpack(kType, rows.read(which, i, v));
      forget_origin(held[which][i][v]);
      return unpack(kType, held[which][i][v]);
    };

    float sums[kCentered ? 2 * kRows : kRows] = {};
    float unused = 0.0F;
    const auto sum_d = [&](int i) -> float& { return kCentered ? sums[kCentered ? kRows + i : 0] : unused; };
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (team.col(v, kVectors) >= params.cols) continue;
      const Vec g = gamma.get(first_vector + 32 * v);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        accumulate(stats[i], input(Rows::kX, i, v), input(Rows::kDz, i, v), g, sum_d(i), sums[i],
                   column_sums[0][v], column_sums[1][v]);
      }
    }
    team.sum<kVectors == 1>(sums);

    wait_for_copies<kHolds ? 1 : 0>();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const RowMeans means{kCentered ? sum_d(i) * params.inverse_cols : 0.0F, sums[i] * params.inverse_cols};
      char* const dx_row = params.dx.data + rows.nth(row, i) * params.dx.pitch;
      const int cols = rows.nth(row, i) < params.rows ? params.cols : 0;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (team.col(v, kVectors) >= cols) continue;

        Vec dx = input_grad(stats[i], means, input(Rows::kX, i, v), input(Rows::kDz, i, v),
                            gamma.get(first_vector + 32 * v));
        if (has_add) dx = dx + unpack(kType, rows.read(Rows::kAdd, i, v));
        store_floats<true, 32>(kType, dx_row + team.col(0, kVectors) * size_of(kType) + v * Rows::kStep, dx,
                               kVec);
      }
    }
    if constexpr (!kHolds) fetch_inputs(row + stride);
    fetch_add(row + stride);
  }

  wait_for_copies<0>();
  const int vectors = vectors_in(params.cols);
#pragma unroll
  for (int which = 0; which < (kCentered ? 2 : 1); ++which) {
    if (params.partials[which] == nullptr) continue;
    __syncthreads();
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (team.col(v, kVectors) >= params.cols) continue;
      ColumnFloats::planar(stage + team.index * 2 * vectors, vectors)
          .set(first_vector + 32 * v, column_sums[which][v]);
    }
    __syncthreads();
    write_partials(params, which, stage, team.per_block(), 2 * vectors);
  }
}

template <DType kType, bool kCentered>
Kernel<NormBackwardParams> staged_of_type(Staging staging) {
  constexpr int kUsual = staged_vectors(kType, Staging::Usual);
  if (staging == Staging::Narrow) return handle(norm_backward_staged<kType, kUsual, 1, kCentered>);
  if (staging == Staging::Usual) return handle(norm_backward_staged<kType, 1, kUsual, kCentered>);
  return handle(norm_backward_staged<kType, 1, staged_vectors(kType, Staging::Wide), kCentered>);
}

template <bool kCentered>
Kernel<NormBackwardParams> staged_of_kind(DType dtype, Staging staging) {
  if (dtype == DType::BF16) return staged_of_type<DType::BF16, kCentered>(staging);
  return dtype == DType::F16 ? staged_of_type<DType::F16, kCentered>(staging)
                             : staged_of_type<DType::F32, kCentered>(staging);
}

}  // namespace

Kernel<NormBackwardParams> staged_backward_kernel(DType dtype, Staging staging, bool centered) {
  return centered ? staged_of_kind<true>(dtype, staging) : staged_of_kind<false>(dtype, staging);
}

}  // namespace fuse8::cuda
