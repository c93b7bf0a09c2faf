// Norm forward with a rowwise output and one scale, or none.
//
// Bytes  x is read once and z written once. A team keeps its row packed in registers between the statistics
// and
//        the output; what does not fit (beyond 16384 BF16 columns) is read again, from L2.
#include "cuda/device/row_stats.cuh"
#include "cuda/device/tensor_sink.cuh"
#include "cuda/device/weights.cuh"

namespace fuse8::cuda {
namespace {

// Otherwise each vector's weights would miss in turn, after the statistics, which a short launch cannot hide.
__device__ __forceinline__ void prefetch_weights(const Weights& weights, int cols) {
  constexpr unsigned kFirstWave = 256;
  if (blockIdx.x >= kFirstWave) return;
  const int bytes = cols * size_of(weights.dtype);
#pragma unroll 1
  for (int offset = threadIdx.x * 32; offset < bytes; offset += blockDim.x * 32) {
    prefetch_l1(weights.gamma.data + offset);
    if (weights.beta.data != nullptr) prefetch_l1(weights.beta.data + offset);
  }
}

template <class Access, int kRows, int kVectors>
constexpr int kBlocks = !Access::kAligned || kRows * kVectors * Access::kRegisters > 32 ? 2
                        : kRows* kVectors* Access::kRegisters > 16                      ? 3
                                                                                        : 4;

template <class Access, int kRows, int kVectors>
__global__ void __launch_bounds__(256, kBlocks<Access, kRows, kVectors>)
    norm_rows(const __grid_constant__ NormRowsParams params) {
  if (!begin_kernel(params.noop)) return;
  const StatsParams& in = params.stats;
  const Out& z = params.target.rowwise;
  const DType z_dtype = params.format.dtype;
  const CachePolicy store_policy = cache_policy(params.format.evict);
  const float scale = tensor_scale(params.format, params.target);
  prefetch_weights(params.weights, in.cols);

  Team<false> team(in.team_size);
  const std::int64_t batch_rows = team.per_block() * kRows;
  float amax = 0.0F;
#pragma unroll 1
  for (std::int64_t first = blockIdx.x * batch_rows; first < in.rows; first += gridDim.x * batch_rows) {
    RowBatch<Access, kRows, kVectors> batch(in, team, first);
    batch.compute(store_policy);
#pragma unroll 1
    for (int chunk = batch.last_chunk();;) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const int col = team.col(chunk + v);
        if (col < 0 || col - team.rank * kVec >= in.cols) continue;
        const Affine affine = load_affine<Access::kAligned>(params.weights, col, in.cols - col);
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          forget_origin(batch.raw[i][v]);
          const int count = batch.count(i, chunk + v);
          const Vec x = Access::decode(in.dtype, batch.raw[i][v]);
          const Vec y = affine.apply(x, batch.stats[i].mu, batch.stats[i].rsigma);
          if (count > 0)
            amax = max_magnitude(
                amax, make_vec([&](int k) { return Access::kAligned || k < count ? y[k] : 0.0F; }));
          if (z.data == nullptr) continue;
          char* row = z.data + batch.row(i) * z.pitch;
          if (is_fp8(z_dtype)) {
            store_words<Access::kAligned>(row + col, scaled_fp8(z_dtype, y, scale), count, team.lane(),
                                          store_policy);
          } else {
            store_floats<Access::kAligned>(z_dtype, row + col * size_of(z_dtype), y, count, team.lane(),
                                           store_policy);
          }
        }
      }
      if (kVectors == 1 || chunk <= 0) break;
      chunk -= kVectors;
      batch.load(params.normalized, chunk, cache_policy(Evict::First));
    }
  }

  if (blockIdx.x == 0 && threadIdx.x == 0) write_scale_inv(params.target, scale);
  if (params.target.amax == nullptr || in.rows == 0) return;
  BlockAmax::post(amax);
  __syncthreads();
  BlockAmax::commit(params.format, params.target);
}

}  // namespace

Kernel<NormRowsParams> norm_rows_kernel(Variant variant, RowHold hold) {
  return visit_access(variant, [&]<class Access>(Access) {
    if (hold == RowHold::FourNarrowRows) return handle(norm_rows<Access, 4, 1>);
    if constexpr (Access::kAligned) {
      if (hold == RowHold::EightVectors) return handle(norm_rows<Access, 1, 8>);
    }
    return handle(norm_rows<Access, 1, 4>);
  });
}

}  // namespace fuse8::cuda
