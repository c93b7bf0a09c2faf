// Plans and launches norm forward: the row kernel where it can write the output, and otherwise the lookahead
// kernel.
#include "cuda/describe.hpp"
#include "cuda/engine.hpp"

namespace fuse8::cuda {
namespace {

// The kernels are indexed by whether the call is aligned, which only its pointers tell.
struct ForwardPlan : NormPlan {
  int team_size = 0;
  int row_block = 0;
  int batch_rows = 0;
  Kernel<NormRowsParams> rows[2];
  bool needs_tiles = false;
  std::int64_t lead = 0;
  Kernel<NormTilesParams> tiles[2];
};

StatsParams to_stats(const ForwardPlan& plan, const NormForward& args, float epsilon, Evict evict) {
  return {.x = to_in(args.x),
          .residual = to_in(args.residual),
          .sum = to_out(args.sum),
          .mu = static_cast<float*>(args.mu.data),
          .rsigma = static_cast<float*>(args.rsigma.data),
          .rows = args.x.rows,
          .cols = static_cast<int>(args.x.cols),
          .team_size = plan.team_size,
          .epsilon = epsilon,
          .dtype = args.x.dtype,
          .evict = evict};
}

SinkFormat norm_format(const NormForward& args, Evict evict) {
  SinkFormat format = to_format(args.z, args.x.dtype, evict);
  format.amax_dtype = norm_amax_dtype(args.z);
  return format;
}

void launch_rows(const ForwardPlan& plan, bool is_aligned, const NormForward& args,
                 const NormOptions& options, const Context& context) {
  const tuning::CacheHints hints = tuning::streaming_hints();
  const NormRowsParams params{.stats = to_stats(plan, args, options.epsilon, hints.load),
                              .normalized = to_in(args.sum.present() ? ConstView(args.sum) : args.x),
                              .weights = to_weights(args.gamma, args.beta, options.gamma_mode),
                              .format = norm_format(args, hints.store),
                              .target = to_target(args.z, {args.x.rows, args.x.cols}),
                              .noop = context.noop};
  const Shape shape{numerics::ceil_div(args.x.rows, plan.batch_rows), plan.row_block};
  Queue(args.x.device, context).launch(plan.rows[is_aligned ? 1 : 0], shape, params);
}

void launch_tiles(const ForwardPlan& plan, bool is_aligned, const NormForward& args,
                  const NormOptions& options, const Context& context) {
  const Queue queue(args.x.device, context);
  auto* const words = workspace_start<std::uint64_t>(context.workspace);
  auto* const published = reinterpret_cast<RowStats*>(words + kTicketWords);
  const std::int64_t word_count = kTicketWords + args.x.rows;
  if (tuned(Knob::ResetKernel, false)) {
    queue.launch(fill_ones_kernel(), {numerics::ceil_div(word_count, 1024), 256}, {words, word_count});
  } else {
    queue.fill(words, 0xFF, word_count * sizeof(std::uint64_t));
  }

  const tuning::CacheHints hints = tuning::lookahead_hints();
  const numerics::Extent matrix{args.x.rows, args.x.cols};
  const TileGrid grid = to_grid(matrix);
  const std::int64_t tiles = std::int64_t{grid.down} * grid.across;
  const NormTilesParams params{
      .stats = to_stats(plan, args, options.epsilon, tuning::stats_evict()),
      .tiles = {.source = {.x = to_in(args.sum.present() ? ConstView(args.sum) : args.x),
                           .dtype = args.x.dtype,
                           .evict = hints.load,
                           .weights = to_weights(args.gamma, args.beta, options.gamma_mode),
                           .published = published,
                           .x_is_published = args.sum.present()},
                .format = norm_format(args, hints.store),
                .target = to_target(args.z, matrix),
                .grid = grid,
                .noop = context.noop},
      .published = published,
      .ticket = reinterpret_cast<std::uint32_t*>(words),
      .lead = static_cast<std::uint32_t>(std::min(plan.lead, tiles))};
  const Kernel<NormTilesParams> kernel = plan.tiles[is_aligned ? 1 : 0];
  queue.launch(kernel, tile_shape(queue, kernel.function, tiles + params.lead, staged_size(args.z)), params);
}

}  // namespace

std::unique_ptr<NormPlan> CudaEngine::plan(const NormForward& args, int /*sm_budget*/) const {
  const tuning::RowPolicy& policy = tuning::row_policy(args.x.cols);
  auto plan = std::make_unique<ForwardPlan>();
  plan->team_size = policy.team_size;
  plan->row_block = tuning::row_block(policy.team_size);
  plan->batch_rows = plan->row_block / policy.team_size * (policy.hold == RowHold::FourNarrowRows ? 4 : 1);
  plan->needs_tiles = args.z.columnwise.present() || numerics::is_blockwise(args.z.scaling);
  // A tile waits for statistics from anywhere in its row of tiles, which must all have earlier tickets.
  const std::int64_t tile_bytes =
      std::int64_t{kTile} * kTile * size_of(args.x.dtype) * (args.sum.present() ? 2 : 1);
  plan->lead = std::max(numerics::ceil_div(args.x.cols, kTile), tuning::lead_bytes() / tile_bytes);
  for (const int is_aligned : {0, 1}) {
    const Variant variant{args.x.dtype, is_aligned == 1, sink_of(args.z)};
    plan->rows[is_aligned] = norm_rows_kernel(variant, policy.hold);
    plan->tiles[is_aligned] = norm_tiles_kernel(variant);
  }
  return plan;
}

void CudaEngine::norm(const NormPlan& plan, const NormForward& args, const NormOptions& options,
                      const Context& context) const {
  if (args.x.rows == 0) {
    quantize(Values{args.x}, args.z, {}, context);  // For the scale_inv and the padding.
    return;
  }
  const auto& forward = static_cast<const ForwardPlan&>(plan);
  const bool is_aligned =
      all_aligned(args.x, args.gamma, args.beta, args.residual, args.sum) && aligned(args.z);
  (forward.needs_tiles ? launch_tiles : launch_rows)(forward, is_aligned, args, options, context);
}

}  // namespace fuse8::cuda
