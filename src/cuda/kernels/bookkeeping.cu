// The small kernels around the casts: amaxes, scales and their histories.
#include "cuda/device/access.cuh"
#include "cuda/device/tensor_sink.cuh"

namespace fuse8::cuda {
namespace {

__device__ __forceinline__ std::int64_t grid_thread() {
  return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}
__device__ __forceinline__ std::int64_t grid_threads() { return std::int64_t{gridDim.x} * blockDim.x; }

__global__ void fill_ones(const FillParams params) {
  begin_kernel();
  for (std::int64_t k = grid_thread(); k < params.count; k += grid_threads())
    params.data[k] = ~std::uint64_t{0};
}

__global__ void reset_amaxes(const __grid_constant__ ResetParams params) {
  if (begin_kernel(params.noop) && static_cast<int>(threadIdx.x) < params.count)
    *params.amaxes[threadIdx.x] = 0.0F;
}

__global__ void compute_scales(const ScaleParams params) {
  if (!begin_kernel(params.noop)) return;
  const ScaleFromAmax& args = params.args;
  for (std::int64_t k = grid_thread(); k < args.amax.cols; k += grid_threads()) {
    const float amax = static_cast<const float*>(args.amax.data)[k];
    static_cast<float*>(args.scale.data)[k] =
        numerics::scale_from_amax(amax, args.fp8, args.rule, numerics::kFloatMax);
  }
}

// A block takes a few columns and walks down them. It may work in place, so each stretch is read before it is
// written.
__global__ void __launch_bounds__(kHistoryColumns* kHistoryRows) roll_histories(const HistoryParams params) {
  __shared__ int maxima[kHistoryColumns];
  if (!begin_kernel(params.noop)) return;
  const DelayedUpdate& args = params.args;
  const std::int64_t length = args.history.rows;
  const int x = threadIdx.x % kHistoryColumns;
  const int y = threadIdx.x / kHistoryColumns;
  for (std::int64_t first = std::int64_t{blockIdx.x} * kHistoryColumns; first < args.history.cols;
       first += std::int64_t{gridDim.x} * kHistoryColumns) {
    const std::int64_t col = first + x;
    const bool inside = col < args.history.cols;
    const float* old = static_cast<const float*>(args.history.data) + col;
    const float newest = inside ? old[0] : 0.0F;
    if (y == 0) maxima[x] = 0;
    float amax = 0.0F;
    for (std::int64_t top = 0; top < length; top += kHistoryRows) {
      const std::int64_t k = top + y;
      const float next = inside && k + 1 < length ? old[(k + 1) * args.history.row_stride] : newest;
      amax = next > amax ? next : amax;
      __syncthreads();
      if (inside && k < length)
        static_cast<float*>(args.new_history.data)[k * args.new_history.row_stride + col] =
            k == 0 ? 0.0F : next;
    }
    atomicMax(&maxima[x], __float_as_int(amax));
    __syncthreads();
    if (inside && y == 0) {
      const float chosen = args.choice == AmaxChoice::Max ? __int_as_float(maxima[x]) : newest;
      const float old_scale = static_cast<const float*>(args.scale.data)[col];
      static_cast<float*>(args.new_scale.data)[col] =
          numerics::delayed_scale(chosen, old_scale, params.target);
    }
  }
}

__global__ void finish_output(const FinishParams params) {
  begin_kernel();
  const SinkTarget& target = params.target;
  write_scale_inv(target, target.scale != nullptr ? *target.scale : 1.0F);
  if (target.amax != nullptr)
    atomicMax(reinterpret_cast<int*>(target.amax), __float_as_int(*params.found_amax));
}

}  // namespace

Kernel<FillParams> fill_ones_kernel() { return handle(fill_ones); }
Kernel<ResetParams> reset_amax_kernel() { return handle(reset_amaxes); }
Kernel<ScaleParams> compute_scale_kernel() { return handle(compute_scales); }
Kernel<HistoryParams> history_kernel() { return handle(roll_histories); }
Kernel<FinishParams> finish_kernel() { return handle(finish_output); }

}  // namespace fuse8::cuda
