// The column reduction that finishes dbias, dgamma and dbeta: rows of partial sums in, one row out.
//
// A block takes a few columns and splits the rows over its threads, so that tall, narrow partials spread over
// many SMs too. The order of the additions depends on the partials' shape alone.
#include "cuda/device/access.cuh"

namespace fuse8::cuda {
namespace {

__device__ __forceinline__ void operator+=(float4& a, const float4& b) {
  a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ __forceinline__ void store_sum(const ReduceParams& params, const ReduceParams::Plane& plane,
                                          std::int64_t col, float sum) {
  if (plane.dtype == DType::F32) {
    float& out = static_cast<float*>(plane.out)[col];
    out = params.accumulate ? out + sum : sum;
  } else {
    static_cast<std::uint16_t*>(plane.out)[col] =
        static_cast<std::uint16_t>(pack<2>(plane.dtype, {sum}).w[0]);
  }
}

__global__ void __launch_bounds__(kReduceThreads)
    reduce_columns(const __grid_constant__ ReduceParams params) {
  constexpr int kWarps = kReduceThreads / 32;
  constexpr int kInFlight = 8;
  __shared__ float4 of_warp[kWarps][32];
  if (!begin_kernel(params.noop)) return;
  const float factor = params.factor != nullptr && params.rows > 0 ? *params.factor : 1.0F;
  const int across = params.lanes_across;
  const int down = kReduceThreads / across;
  const std::int64_t pitch = partial_pitch(params.cols);
  const auto groups = static_cast<std::uint32_t>((params.cols + 4 * across - 1) >> (2 + __ffs(across) - 1));

  for (std::uint32_t item = blockIdx.x; item < groups * params.plane_count; item += gridDim.x) {
    const ReduceParams::Plane& plane = params.planes[item < groups ? 0 : 1];
    const std::int64_t first_col = std::int64_t{item < groups ? item : item - groups} * 4 * across;
    const std::int64_t col = first_col + 4 * (threadIdx.x & (across - 1));
    float4 sum{};
#pragma unroll 1
    for (std::int64_t base = threadIdx.x / across; base < params.rows && col < params.cols;
         base += kInFlight * down) {
      float4 terms[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const std::int64_t row = base + n * down;
        terms[n] = row < params.rows ? *reinterpret_cast<const float4*>(plane.partials + row * pitch + col)
                                     : float4{};
      }
#pragma unroll
      for (const float4& term : terms) sum += term;
    }
    for (int offset = across; offset < 32; offset *= 2) {
      sum += float4{__shfl_xor_sync(kAllLanes, sum.x, offset), __shfl_xor_sync(kAllLanes, sum.y, offset),
                    __shfl_xor_sync(kAllLanes, sum.z, offset), __shfl_xor_sync(kAllLanes, sum.w, offset)};
    }
    of_warp[threadIdx.x / 32][threadIdx.x % 32] = sum;
    __syncthreads();
    if (static_cast<int>(threadIdx.x) < 4 * across && first_col + threadIdx.x < params.cols) {
      float total = 0.0F;
#pragma unroll
      for (const auto& sums : of_warp) total += reinterpret_cast<const float*>(sums)[threadIdx.x];
      store_sum(params, plane, first_col + threadIdx.x, total * factor);
    }
    __syncthreads();
  }
}

}  // namespace

Kernel<ReduceParams> reduce_kernel() { return handle(reduce_columns); }

}  // namespace fuse8::cuda
