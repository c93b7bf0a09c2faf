#include "cuda/engine.hpp"
#include "cuda/policy/others.hpp"

namespace fuse8::cuda {

void reduce_columns(const Queue& queue, ReduceParams params) {
  if (params.plane_count == 0 || params.cols == 0) return;
  const auto choice = policy::reduction(queue.card(), {params.rows, params.cols}, params.plane_count);
  params.across_bits = choice.across_bits;
  params.groups = choice.groups;
  queue.launch(reduce_kernel(), choice.launch, params);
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
