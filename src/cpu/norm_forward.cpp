// Norm forward: statistics for a row of tiles, then those tiles as a `Normalized` source while x is in cache.
#include <algorithm>

#include "cpu/backend.hpp"
#include "cpu/operations.hpp"
#include "cpu/parallel.hpp"
#include "cpu/tile_engine.hpp"
#include "numerics/norm.hpp"

namespace fuse8::cpu {
namespace {

// With fewer rows of tiles than this for each thread, some threads would idle for much of the call.
constexpr Index kPanelsPerThread = 4;

ConstView normalized_input(const NormForward& args) {
  return args.residual.present() ? ConstView(args.sum) : args.x;
}

void add_residual(const NormForward& args, Index row) {
  alignas(64) float values[kLongestRun];
  alignas(64) float residual[kLongestRun];
  for_each_run(args.x.cols, [&](Index col, Index count) {
    load_run(args.x, row, col, count, values);
    load_run(args.residual, row, col, count, residual);
    kernels().add(values, residual, count);
    store_run(args.sum, row, col, count, values);
  });
}

// The runs are merged in double, so the error does not grow with the width.
Moments row_moments(const ConstView& x, const ConstView& z, Index row, bool centered) {
  Moments total{};
  for_each_run(x.cols, [&](Index col, Index count) {
    const Upcoming upcoming{upcoming_run(x, row + 1, col), upcoming_run(z, row, col)};
    const Moments run = kernels().moments(x.dtype, address(x, row, col), count, centered, upcoming);
    if (col == 0) total.pivot = run.pivot;
    const double shift = run.pivot - total.pivot;
    const double moved = run.sum + static_cast<double>(count) * shift;
    total.sum += moved;
    total.squares += centered ? run.squares + shift * (moved + run.sum) : run.squares;
  });
  return total;
}

// Writes a row's sum and statistics.
void prepare_row(const NormForward& args, const NormOptions& options, Index row) {
  if (args.residual.present()) add_residual(args, row);
  const ConstView x = normalized_input(args);
  const bool centered = options.kind == Norm::Layer;
  const Moments total =
      row_moments(x, args.z.rowwise.present() ? ConstView(args.z.rowwise) : x, row, centered);
  const auto width = static_cast<double>(args.x.cols);
  const double shift = centered ? total.sum / width : 0.0;
  if (centered) float_at(args.mu, 0, row) = static_cast<float>(total.pivot + shift);
  const double variance = std::max(total.squares / width - shift * shift, 0.0);
  float_at(args.rsigma, 0, row) = numerics::inverse_sigma(static_cast<float>(variance), options.epsilon);
}

float run_panel(const NormForward& args, const NormOptions& options, const TilePass& pass, Index panel) {
  const TileGrid& grid = pass.grid();
  const Index end = std::min((panel + 1) * grid.height, args.x.rows);
  for (Index row = panel * grid.height; row < end; ++row) prepare_row(args, options, row);
  const Index across = grid.across();
  float amax = 0.0F;
  for (Index k = 0; k < across; ++k) amax = std::max(amax, pass.run_tile(panel * across + k));
  return amax;
}

}  // namespace

void run_norm_forward(const NormForward& args, const NormOptions& options) {
  const bool layer = options.kind == Norm::Layer;
  const Source source = Normalized{.x = normalized_input(args),
                                   .gamma = args.gamma,
                                   .beta = args.beta,
                                   .mu = layer ? args.mu : View(),
                                   .rsigma = args.rsigma,
                                   .gamma_mode = options.gamma_mode};
  const TilePass pass(source, args.z);
  const TileGrid& grid = pass.grid();
  if (grid.down() >= kPanelsPerThread * thread_count()) {
    pass.finish(parallel_max(grid.down(), grid.elements(),
                             [&](Index panel) { return run_panel(args, options, pass, panel); }));
  } else {
    parallel_for(args.x.rows, grid.elements(), [&](Index row) { prepare_row(args, options, row); });
    pass.finish(pass.run_all());
  }
}

}  // namespace fuse8::cpu
