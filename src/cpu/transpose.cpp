// Operations that keep bits, and so never go through FP32.
#include <algorithm>

#include "cpu/column_partials.hpp"
#include "cpu/operations.hpp"
#include "cpu/parallel.hpp"
#include "cpu/tile.hpp"

namespace fuse8::cpu {
namespace {

void sum_scaled_columns(const ConstView& tile, float scale, float* sums) {
  alignas(64) float values[kTile];
  std::fill_n(sums, tile.cols, 0.0F);
  for (Index i = 0; i < tile.rows; ++i) {
    load_run(tile, i, 0, tile.cols, values);
    kernels().multiply_all(values, scale, tile.cols);
    kernels().add(sums, values, tile.cols);
  }
}

}  // namespace

void run_transpose(const ConstView& x, const float* scale_inv, const View& out, const ColumnSums& dbias,
                   const Workspace& workspace) {
  const TileGrid grid{{x.rows, x.cols}};
  const ColumnPartials partials(dbias, workspace, grid.down());
  const float scale = scale_inv != nullptr ? *scale_inv : 1.0F;
  parallel_for(grid.tiles(), grid.elements(), [&](Index index) {
    const Region region = grid.region(index);
    StagedTile staged(x.dtype, region);
    staged.copy_from(x);
    staged.transpose_to(out);
    if (partials.wanted())
      sum_scaled_columns(staged.view(), scale, partials.at(region.row / kTile, region.col));
  });
  partials.finish();
}

void run_swap_first_dims(const ConstView& x, Index first, Index second, const View& out) {
  if (x.cols == 0) return;
  parallel_for(x.rows, x.rows * x.cols,
               [&](Index row) { copy_row(x, row, out, row % second * first + row / second); });
}

}  // namespace fuse8::cpu
