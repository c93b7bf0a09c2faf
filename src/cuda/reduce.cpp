#include "cuda/engine.hpp"
#include "cuda/tuning.hpp"

namespace fuse8::cuda {

void reduce_columns(const Queue& queue, ReduceParams params) {
  if (params.plane_count == 0 || params.cols == 0) return;
  const int across = tuning::reduce_lanes_across(params.rows, params.cols * params.plane_count);
  const std::int64_t groups = numerics::ceil_div(params.cols, std::int64_t{4} * across);
  params.across_bits = std::countr_zero(static_cast<unsigned>(across));
  params.groups = static_cast<std::uint32_t>(groups);
  queue.launch(reduce_kernel(), {groups * params.plane_count, kReduceThreads}, params);
}

void finish_dbias(const Queue& queue, const ColumnSums& dbias, std::int64_t tile_rows, const float* factor,
                  const Context& context) {
  if (!dbias.out.present()) return;
  reduce_columns(queue,
                 {.planes = {{workspace_start<float>(context.workspace), dbias.out.data, dbias.out.dtype}},
                  .plane_count = 1,
                  .accumulate = dbias.accumulate,
                  .rows = tile_rows,
                  .cols = dbias.out.cols,
                  .factor = factor,
                  .noop = context.noop});
}

}  // namespace fuse8::cuda
