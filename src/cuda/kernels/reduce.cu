// The column reduction that finishes dbias, dgamma and dbeta: rows of partial sums in, one row out.
//
// A block takes a few columns and splits the rows over its threads, so that tall, narrow partials spread over
// many SMs too. The order of the additions depends on the partials' shape alone.
#include "cuda/device/access.cuh"
#include "cuda/device/tile.cuh"

namespace fuse8::cuda {
namespace {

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

// Few registers, so that it can start beside the kernel that it waits for.
__global__ void __maxnreg__(48) reduce_columns(const __grid_constant__ ReduceParams params) {
  constexpr int kWarps = kReduceThreads / 32;
  constexpr int kInFlight = 8;
  __shared__ float4 of_warp[kWarps][32];
  admit_successor();
  const int across = 1 << params.across_bits;
  const int down = kReduceThreads >> params.across_bits;
  const std::int64_t pitch = partial_pitch(params.cols);
  for_each_item(params.groups * params.plane_count, [&](std::uint32_t item) {
    const bool second = item >= params.groups;
    const ReduceParams::Plane& plane = params.planes[second ? 1 : 0];
    const std::int64_t first_col = std::int64_t{second ? item - params.groups : item} * 4 * across;
    const std::int64_t col = first_col + 4 * (threadIdx.x & (across - 1));
    const int row = threadIdx.x >> params.across_bits;
    const char* from = reinterpret_cast<const char*>(plane.partials + row * pitch + col);
    const std::int64_t step = down * pitch * sizeof(float);
    int left = col < params.cols ? static_cast<int>(params.rows) - row : 0;
    asm volatile("" : "+l"(from), "+r"(left));  // Computed before the wait, not after it.
    if (!await_predecessor(params.noop)) return false;

    const float factor = params.factor != nullptr && params.rows > 0 ? *params.factor : 1.0F;
    float4 sum{};
#pragma unroll 1
    for (; left > 0; left -= kInFlight * down) {
      Words<4> terms[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n, from += step)
        terms[n] = load_once<4>(from, n * down < left, streaming());
#pragma unroll
      for (const Words<4>& term : terms) {
        sum += float4{__uint_as_float(term.w[0]), __uint_as_float(term.w[1]), __uint_as_float(term.w[2]),
                      __uint_as_float(term.w[3])};
      }
    }
#pragma unroll 1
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
    return true;
  });
}

}  // namespace

Kernel<ReduceParams> reduce_kernel() { return handle(reduce_columns); }

}  // namespace fuse8::cuda
