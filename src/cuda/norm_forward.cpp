// Plans and launches norm forward: the row kernel where it can write the output, and otherwise the lookahead
// kernel.
#include <limits>
#include <optional>

#include "cuda/describe.hpp"
#include "cuda/engine.hpp"

namespace fuse8::cuda {
namespace {

// One way to run the call. The lookahead kernel can serve any; the row kernel is faster where it applies.
struct Choice {
  std::optional<tuning::RowLaunch> rows;
  Kernel<NormRowsParams> rows_kernel;
  Kernel<NormTilesParams> tiles_kernel;
};

// Only a call's pointers tell whether it is aligned.
struct ForwardPlan : NormPlan {
  Choice aligned;
  Choice unaligned;
  std::int64_t lead = 0;
  std::int64_t ahead = 0;
};

Choice choose(const NormForward& args, bool is_aligned, int sm_budget) {
  const Variant variant{args.x.dtype, is_aligned, sink_of(args.z)};
  Choice choice{.tiles_kernel = norm_tiles_kernel(variant)};
  // The row kernel has no loop over rows, which would cost it a fifth of its speed, so its grid cannot be
  // capped.
  const bool capped = sm_budget > 0 && sm_budget < card(args.x.device).sm_count;
  if (capped || args.z.columnwise.present() || variant.sink == SinkKind::Block) return choice;
  choice.rows = tuning::row_launch(args.x.cols, is_aligned && size_of(args.x.dtype) == 2);
  if (choice.rows) choice.rows_kernel = norm_rows_kernel(variant, choice.rows->hold);
  return choice;
}

StatsParams to_stats(const NormForward& args, float epsilon) {
  return {.x = to_in(args.x),
          .residual = to_in(args.residual),
          .sum = to_out(args.sum),
          .mu = static_cast<float*>(args.mu.data),
          .rsigma = static_cast<float*>(args.rsigma.data),
          .rows = args.x.rows,
          .cols = static_cast<int>(args.x.cols),
          .segments = Divisor(static_cast<std::uint32_t>(numerics::ceil_div(args.x.cols, Segment::kCols))),
          .inverse_cols = static_cast<float>(1.0 / static_cast<double>(args.x.cols)),
          .epsilon = epsilon,
          .dtype = args.x.dtype};
}

SinkFormat norm_format(const NormForward& args) {
  SinkFormat format = to_format(args.z, args.x.dtype);
  format.amax_dtype = norm_amax_dtype(args.z);
  return format;
}

void launch_rows(Kernel<NormRowsParams> kernel, tuning::RowLaunch launch, bool is_aligned,
                 const NormForward& args, const NormOptions& options, const Context& context) {
  const Queue queue(args.x.device, context);
  const auto [hold, lanes, rows] = launch;
  const std::int64_t blocks =
      numerics::ceil_div(args.x.rows, hold == RowHold::FourTinyRows ? 4 * rows : rows);
  const NormRowsParams params{.stats = to_stats(args, options.epsilon),
                              .weights = to_weights(args.gamma, args.beta, options.gamma_mode),
                              .format = norm_format(args),
                              .target = to_target(args.z, {args.x.rows, args.x.cols}),
                              .read_again = !has_data(args.z),
                              .start = queue.start(blocks, 1024 / (lanes * rows))};

  queue.launch(kernel, {blocks, lanes, shift_bytes(lanes * rows, is_aligned), rows}, params);
}

void launch_tiles(Kernel<NormTilesParams> kernel, const ForwardPlan& plan, bool is_aligned,
                  const NormForward& args, const NormOptions& options, const Context& context) {
  const Queue queue(args.x.device, context);
  auto* const words = workspace_start<std::uint64_t>(context.workspace);
  auto* const published = reinterpret_cast<RowStats*>(words + kTicketWords);
  const std::int64_t word_count = kTicketWords + args.x.rows;
  // A kernel, since unlike a memset it lets the next one start early.
  queue.launch(fill_ones_kernel(), {numerics::ceil_div(word_count, 1024), 256}, {words, word_count});

  const numerics::Extent matrix{args.x.rows, args.x.cols};
  const TileGrid grid = to_grid(matrix);
  const std::int64_t tiles = tile_count_of(grid);
  // All the blocks start at once, so all of them prefetch.
  const NormTilesParams params{
      .stats = to_stats(args, options.epsilon),
      .tiles = {.source = {.x = to_in(args.sum.present() ? ConstView(args.sum) : args.x),
                           .dtype = args.x.dtype,
                           .weights = to_weights(args.gamma, args.beta, options.gamma_mode),
                           .published = published},
                .format = norm_format(args),
                .target = to_target(args.z, matrix),
                .grid = grid,
                .start = queue.start(1, 2 * kLookaheadBlocks)},
      .published = published,
      .ticket = reinterpret_cast<std::uint32_t*>(words),
      .ahead = static_cast<std::uint32_t>(plan.ahead),
      .lead = static_cast<std::uint32_t>(std::min(plan.lead, tiles))};
  const std::int64_t blocks =
      std::min(tiles + params.lead, std::int64_t{kLookaheadBlocks} * queue.card().sm_count);
  queue.launch(kernel, tile_shape(queue, kernel.function, blocks, staged_size(args.z), is_aligned), params);
}

}  // namespace

std::unique_ptr<NormPlan> CudaEngine::plan(const NormForward& args, int sm_budget) const {
  auto plan = std::make_unique<ForwardPlan>();
  plan->aligned = choose(args, true, sm_budget);
  plan->unaligned = choose(args, false, sm_budget);
  // A tile waits for statistics from anywhere in its row of tiles, which must all have earlier tickets.
  const std::int64_t tile_bytes =
      std::int64_t{kTile} * kTile * size_of(args.x.dtype) * (args.sum.present() ? 2 : 1);
  plan->lead = std::max(numerics::ceil_div(args.x.cols, kTile), tuning::lead_bytes() / tile_bytes);
  plan->ahead = tuning::ahead_bytes(args.x.cols) / tile_bytes;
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
  const Choice& choice = is_aligned ? forward.aligned : forward.unaligned;
  if (choice.rows && args.x.rows <= std::numeric_limits<std::int32_t>::max()) {
    launch_rows(choice.rows_kernel, *choice.rows, is_aligned, args, options, context);
  } else {
    launch_tiles(choice.tiles_kernel, forward, is_aligned, args, options, context);
  }
}

}  // namespace fuse8::cuda
