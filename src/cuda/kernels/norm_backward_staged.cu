// Norm backward for aligned rows of one dtype that fit a block's registers.
//
// Bytes  x, dz and add are read once and dx is written once.
// Plan   One block for each SM walks over batches of rows. A thread keeps the same columns throughout, so
// their
//        dgamma and dbeta stay in its registers. Those leave no room for a second batch, so the next one
//        waits in shared memory, where cp.async puts it while this one is computed. A thread reads back only
//        what it copied itself, so that needs no barrier.
// Order  Each block leaves one row of partial sums, and the reduction kernel adds them in a fixed order.
#include "cuda/device/row_grad.cuh"

namespace fuse8::cuda {
namespace {

template <DType kType, int kRows, int kVectors>
class StagedRows {
 public:
  using Access = Packed<kType>;
  using Raw = typename Access::Raw;
  enum Matrix { kX, kDz, kAdd };

  __device__ __forceinline__ StagedRows(const NormBackwardParams& params, const Team<true>& team,
                                        uint4* memory)
      : params_(params),
        team_(team),
        slots_(memory + threadIdx.x),
        policy_(cache_policy(params.load_evict)) {}

  __device__ __forceinline__ std::int64_t row(std::int64_t first, int i) const {
    return first + i * team_.per_block() + team_.index;
  }

  __device__ __forceinline__ void fetch(Matrix which, const In& matrix, std::int64_t first) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const char* from = matrix.data + row(first, i) * matrix.pitch;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const bool wanted = row(first, i) < params_.rows && team_.col(v) < params_.cols;
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          const char* at = wanted ? from + team_.col(v) * size_of(kType) + 16 * part : matrix.data;
          copy_async(slot(which, i, v, part), at, wanted, policy_);
        }
      }
    }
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

  const NormBackwardParams& params_;
  const Team<true>& team_;
  uint4* slots_;
  CachePolicy policy_;
};

template <DType kType, int kRows, int kVectors>
__global__ void __launch_bounds__(kStagedThreads, 1)
    norm_backward_staged(const __grid_constant__ NormBackwardParams params) {
  using Rows = StagedRows<kType, kRows, kVectors>;
  if (!begin_kernel(params.noop)) return;
  Team<true> team(params.team_size);
  const bool has_add = params.add.data != nullptr;
  const int gamma_vectors = team.size * kVectors;
  const auto gamma = ColumnFloats::planar(reinterpret_cast<float4*>(dynamic_shared()), gamma_vectors);
  float4* const stage = gamma.data + 2 * gamma_vectors;
  const Rows rows(params, team, reinterpret_cast<uint4*>(stage));

  RowStats next_stats[kRows];
  const auto fetch_inputs = [&](std::int64_t first) {
    rows.fetch(Rows::kX, params.x, first);
    rows.fetch(Rows::kDz, params.dz, first);
    commit_copies();
#pragma unroll
    for (int i = 0; i < kRows; ++i) next_stats[i] = load_stats(params, rows.row(first, i));
  };
  const auto fetch_add = [&](std::int64_t first) {
    if (has_add) rows.fetch(Rows::kAdd, params.add, first);
    commit_copies();
  };

  const std::int64_t batch_rows = team.per_block() * kRows;
  const std::int64_t stride = gridDim.x * batch_rows;
  fetch_inputs(blockIdx.x * batch_rows);
  fetch_add(blockIdx.x * batch_rows);
#pragma unroll 1
  for (int vector = threadIdx.x; vector < gamma_vectors; vector += blockDim.x) {
    gamma.set(vector, load_gamma<true>(params.weights, vector * kVec, params.cols - vector * kVec));
  }
  __syncthreads();

  const CachePolicy store_policy = cache_policy(params.store_evict);
  Vec column_sums[2][kVectors] = {};
#pragma unroll 1
  for (std::int64_t first = blockIdx.x * batch_rows; first < params.rows; first += stride) {
    typename Rows::Raw x[kRows][kVectors], dz[kRows][kVectors];
    RowStats stats[kRows];
    wait_for_copies<1>();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      stats[i] = next_stats[i];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        x[i][v] = rows.read(Rows::kX, i, v);
        dz[i][v] = rows.read(Rows::kDz, i, v);
      }
    }
    fetch_inputs(first + stride);

    float sums[2 * kRows] = {};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (team.col(v) >= params.cols) continue;
      const Vec g = gamma.get(team.col(v) / kVec);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        accumulate(stats[i], unpack(kType, x[i][v]), unpack(kType, dz[i][v]), g, sums[2 * i], sums[2 * i + 1],
                   column_sums[0][v], column_sums[1][v]);
      }
    }
    team.template sum<kVectors == 1>(sums);

    wait_for_copies<1>();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const RowMeans means(params, sums[2 * i], sums[2 * i + 1]);
      const std::int64_t row = rows.row(first, i);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (team.col(v) >= params.cols) continue;
        forget_origin(x[i][v]);
        forget_origin(dz[i][v]);
        Vec dx = input_grad(stats[i], means, unpack(kType, x[i][v]), unpack(kType, dz[i][v]),
                            gamma.get(team.col(v) / kVec));
        if (has_add) dx = dx + unpack(kType, rows.read(Rows::kAdd, i, v));
        store_floats<true>(kType, params.dx.data + row * params.dx.pitch + team.col(v) * size_of(kType), dx,
                           row < params.rows ? kVec : 0, {}, store_policy);
      }
    }
    fetch_add(first + stride);
  }

  wait_for_copies<0>();
  const int vectors = vectors_in(params.cols);
  const bool alone = team.per_block() == 1;
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    if (params.partials[which] == nullptr) continue;
    const ColumnFloats own = alone ? block_partials(params, which)
                                   : ColumnFloats::planar(stage + team.index * 2 * vectors, vectors);
    __syncthreads();
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (team.col(v) < params.cols) own.set(team.col(v) / kVec, column_sums[which][v]);
    }
    if (alone) continue;
    __syncthreads();
    write_partials(params, which, stage, team.per_block(), 2 * vectors);
  }
}

template <DType kType>
Kernel<NormBackwardParams> staged_of_type(bool narrow) {
  constexpr int kHeld = staged_vectors(kType);
  return handle(narrow ? norm_backward_staged<kType, kHeld, 1> : norm_backward_staged<kType, 1, kHeld>);
}

}  // namespace

Kernel<NormBackwardParams> staged_backward_kernel(DType dtype, bool narrow) {
  if (dtype == DType::BF16) return staged_of_type<DType::BF16>(narrow);
  return dtype == DType::F16 ? staged_of_type<DType::F16>(narrow) : staged_of_type<DType::F32>(narrow);
}

}  // namespace fuse8::cuda
