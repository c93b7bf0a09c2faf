// Norm forward for so few rows that latency is all that counts, with the row kernel's bits.
//
// Block  One aligned row, and a thread for each vector of it.
// Plan   All loads start together. The first warps take a segment's moments each, from shared memory, and a
//        thread then has only its own 8 values left to do, where the row kernel's has up to 48.
#include "cuda/device/row_stats.cuh"
#include "cuda/device/tensor_sink.cuh"
#include "cuda/device/weights.cuh"

namespace fuse8::cuda {
namespace {

// With `live` false it neither reads nor writes global memory.
template <VectorAccess Access>
__device__ __forceinline__ void normalize_row(const NormRowsParams& params, bool live) {
  __shared__ typename Access::Raw vectors[kMostFewRowThreads];
  __shared__ Moments segments[Merger::kLanes];
  const StatsParams& in = params.stats;
  const std::int64_t row = blockIdx.x;
  const int col = static_cast<int>(thread_x()) * kVec;
  const int count = live ? in.cols - col : 0;
  const char* const own = in.x.data + row * in.x.pitch + col * element_size<Access>(in.dtype);
  const auto raw = Access::load(in.dtype, {own, count, in.x.end}, cache_policy(!in.streams));
  prefetch_l2(own, !live && col < in.cols);
  const float scale = live ? tensor_scale(params.format, params.target) : 1.0F;
  const Affine affine = load_affine<true>(params.weights, col, count);
  vectors[thread_x()] = raw;
  __syncthreads();

  const unsigned warp = thread_x() / 32;
  const unsigned parts = in.geometry.segments.value;
  if (warp < parts) {
    visit_vectors(in.geometry.vectors, [&](auto room) {
      Piece<Access, 0, decltype(room)::value> piece;
      piece.locate(in, row, static_cast<int>(warp), true);
      visit_centered(in, [&](auto centered) {
        const Moments moments = piece.template moments<decltype(centered)::value>([&](int v) {
          return Access::decode(in.dtype, piece.has(v) ? vectors[piece.col(v) / kVec] : decltype(raw){});
        });
        if (thread_x() % 32 == 0) segments[warp] = moments;
      });
    });
  }
  __syncthreads();

  const RowStats stats = row_stats(in, parts > 1 ? merge_segments(segments, parts) : segments[0]);
  const Vec x = Access::decode(in.dtype, raw);
  const Vec y = make_vec([&](int k) {
    return numerics::norm_output(x[k], stats.mu, stats.rsigma, affine.g[k], affine.beta[k]);
  });
  const Out& z = params.target.rowwise;
  visit_encoder(params.format.dtype, scale, [&](int size, auto&& encode) {
    store_words<true>(32, z.data + row * z.pitch + col * size, encode(y), count);
  });
  if (live && thread_x() == blockDim.x - 1) {
    store_stats(in, row, stats);
    if (row == 0) write_scale_inv(params.target, scale);
  }
  if (params.target.amax == nullptr) return;
  BlockAmax::post(max_magnitude(0.0F, y));
  __syncthreads();
  if (live) BlockAmax::commit(params.format, params.target);
}

// Under programmatic dependent launch a block first runs dry, which fetches its code and its arguments while
// it has to wait.
template <VectorAccess Access>
__global__ void __launch_bounds__(kMostFewRowThreads)
    norm_few_rows(const __grid_constant__ NormRowsParams params) {
  admit_successor();
#pragma unroll 1
  for (int live = params.start.prefetch.count == 0 ? 1 : 0; live < 2; ++live) {
    if (live != 0 && !await_predecessor(params.start.noop)) return;
    normalize_row<Access>(params, pinned(live) != 0);
    __syncthreads();
  }
}

}  // namespace

Kernel<NormRowsParams> norm_few_rows_kernel(DType dtype) {
  return visit_access({dtype, true, SinkKind::Floats}, []<class Access>(Access) {
    if constexpr (Access::kAligned) {
      return handle(norm_few_rows<Access>);
    } else {
      return Kernel<NormRowsParams>{};
    }
  });
}

}  // namespace fuse8::cuda
