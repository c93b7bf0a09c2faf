#include "cuda/describe.hpp"
#include "cuda/engine.hpp"
#include "cuda/policy/tiles.hpp"

namespace fuse8::cuda {

void CudaEngine::transpose(const ConstView& x, const float* scale_inv, const View& out,
                           const ColumnSums& dbias, const Context& context) const {
  const Queue queue(x.device, context);
  const policy::Tiles choice = policy::transpose(queue.card(), x, out, dbias.out.present());
  if (x.rows > 0 && x.cols > 0) {
    const TransposeParams params{
        .x = to_in(x),
        .out = to_out(out),
        .rows = x.rows,
        .cols = x.cols,
        .dtype = x.dtype,
        .grid = choice.grid,
        .partials = dbias.out.present() ? workspace_start<float>(context.workspace) : nullptr,
        .start = queue.start(choice.launch)};
    queue.launch(transpose_kernel(size_of(x.dtype), choice.variant.aligned), choice.launch, params);
  }
  finish_dbias(queue, dbias, x.rows > 0 ? choice.grid.down : 0, scale_inv, context);
}

void CudaEngine::swap_first_dims(const ConstView& x, std::int64_t first, std::int64_t second, const View& out,
                                 const Context& context) const {
  if (x.rows == 0 || x.cols == 0) return;
  const std::int64_t row_bytes = x.cols * size_of(x.dtype);
  const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(x.data) |
                              reinterpret_cast<std::uintptr_t>(out.data) | pitch_of(x) | pitch_of(out) |
                              row_bytes;
  const int unit = bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : bits % 2 == 0 ? 2 : 1;
  const SwapParams params{to_in(x), to_out(out), first, second, row_bytes / unit, context.noop};
  const std::int64_t blocks =
      numerics::ceil_div(x.rows * params.units_per_row, std::int64_t{kSwapThreads} * kSwapUnitsPerThread);
  Queue(x.device, context).launch(swap_kernel(unit), {blocks, kSwapThreads}, params);
}

}  // namespace fuse8::cuda
