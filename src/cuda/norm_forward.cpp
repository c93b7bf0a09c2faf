// Plans and launches norm forward.
#include <limits>
#include <optional>

#include "cuda/describe.hpp"
#include "cuda/engine.hpp"

namespace fuse8::cuda {
namespace {

// The kernels that could run the call. The tile kernel can serve any; the row kernel is faster where it
// applies.
struct Choice {
  bool aligned = false;
  std::optional<tuning::RowLaunch> rows;
  Kernel<NormRowsParams> rows_kernel;
  Kernel<NormTilesParams> tiles_kernel;
};

// Only a call's pointers tell whether it is aligned.
struct ForwardPlan : NormPlan {
  Choice aligned;
  Choice unaligned;
};

bool fits_one_tile(const NormForward& args) { return args.x.cols <= kTile; }

Choice choose(const NormForward& args, bool is_aligned, int sm_budget) {
  const Variant variant{args.x.dtype, is_aligned, sink_of(args.z)};
  const Card& gpu = card(args.x.device);
  Choice choice{
      .aligned = is_aligned,
      .tiles_kernel = fits_one_tile(args) ? norm_one_tile_kernel(variant) : norm_tiles_kernel(variant)};
  // The row kernel has no loop over rows, which would cost it a fifth of its speed, so its grid cannot be
  // capped.
  if (sm_budget > 0 && sm_budget < gpu.sm_count) return choice;
  choice.rows = tuning::row_launch(args.x.cols, is_aligned && size_of(args.x.dtype) == 2,
                                   variant.sink == SinkKind::Fp8);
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

std::int64_t row_bytes(const NormForward& args) { return args.x.cols * size_of(args.x.dtype); }

std::int64_t input_row_bytes(const NormForward& args) {
  return row_bytes(args) * (args.sum.present() ? 2 : 1);
}

ConstView normalized_input(const NormForward& args) {
  return args.sum.present() ? ConstView(args.sum) : args.x;
}

NormRowsParams to_rows(const NormForward& args, const NormOptions& options, Start start,
                       const ConstView& addend = {}) {
  return {.stats = to_stats(args, options.epsilon),
          .weights = to_weights(args.gamma, args.beta, options.gamma_mode),
          .format = norm_format(args),
          .target = to_target(args.z, {args.x.rows, args.x.cols}),
          .read_again = !has_data(args.z),
          .start = start,
          .addend = to_in(addend)};
}

void launch_rows(const Choice& choice, const tuning::RowLaunch& launch, const NormForward& args,
                 const NormOptions& options, const Context& context, const ConstView& addend = {}) {
  const Queue queue(args.x.device, context);
  if (choice.aligned && args.z.rowwise.present() && !args.sum.present() && !addend.present() &&
      tuning::few_rows(args.x.rows, args.x.cols, queue.card().sm_count)) {
    const auto threads = static_cast<int>(numerics::round_up(args.x.cols / kVec, 32));
    queue.launch(norm_few_rows_kernel(args.x.dtype), {args.x.rows, threads},
                 to_rows(args, options, queue.start_all_prefetching()));
    return;
  }
  const auto [hold, lanes, rows] = launch;
  const int block_rows = hold == RowHold::FourTinyRows ? 4 * rows : rows;
  const std::int64_t blocks = numerics::ceil_div(args.x.rows, block_rows);
  queue.launch(choice.rows_kernel, {blocks, lanes, shift_bytes(lanes * rows, choice.aligned), rows},
               to_rows(args, options,
                       queue.start({blocks, 1024 / (lanes * rows), block_rows * input_row_bytes(args),
                                    tuning::kRowReach}),
                       addend));
}

NormTilesParams to_tiles(const NormForward& args, const NormOptions& options, int step) {
  const numerics::Extent matrix{args.x.rows, args.x.cols};
  return {.stats = to_stats(args, options.epsilon),
          .tiles = {.source = {.x = to_in(normalized_input(args)),
                               .dtype = args.x.dtype,
                               .weights = to_weights(args.gamma, args.beta, options.gamma_mode)},
                    .format = norm_format(args),
                    .target = to_target(args.z, matrix),
                    .grid = to_grid(matrix, step)}};
}

void launch_one_tile(const Choice& choice, const NormForward& args, const NormOptions& options,
                     const Context& context) {
  const Queue queue(args.x.device, context);
  NormTilesParams params = to_tiles(args, options, kTile);
  params.tiles.source.x = params.stats.x;            // It adds the residual itself.
  params.tiles.source.streams = args.sum.present();  // As in `load_pieces`.
  const std::int64_t tiles = params.tiles.grid.down;
  params.tiles.start = queue.start({tiles, 2, kTile * input_row_bytes(args), tuning::kRowReach});
  queue.launch(choice.tiles_kernel, tile_shape(tiles, staged_size(args.z, choice.aligned), choice.aligned),
               params);
}

// The lookahead kernel's dynamic shared memory, apart from its slots: the stage, and room to shift stores.
int fixed_bytes(const NormForward& args, bool is_aligned) {
  return tile_shape(1, staged_size(args.z, is_aligned), is_aligned).shared_bytes;
}

// A slot for each group of lanes.
int slot_bytes(const NormForward& args, bool is_aligned) {
  const bool wide = args.x.cols > ShortRow::kCols;
  const int runs = kTileThreads / (wide ? Segment::kLanes : ShortRow::kLanes) * (args.sum.present() ? 2 : 1);
  return runs * staged_bytes(wide ? Segment::kCols : ShortRow::kCols, size_of(args.x.dtype), is_aligned);
}

// How many fit when an SM holds `blocks`.
int fitting_slots(const NormForward& args, bool is_aligned, int blocks) {
  // What the kernel declares itself: a block scaling's maxima, and the moments.
  const int static_bytes = (sink_of(args.z) == SinkKind::Block ? 25 : 4) * 1024;
  return (shared_limit(card(args.x.device)) / blocks - static_bytes - fixed_bytes(args, is_aligned)) /
         slot_bytes(args, is_aligned);
}

void launch_lookahead(const Choice& choice, const NormForward& args, const NormOptions& options,
                      const Context& context) {
  const Queue queue(args.x.device, context);
  NormTilesParams params = to_tiles(args, options, tile_step(args.z, args.x.dtype, choice.aligned));
  auto* const words = workspace_start<std::uint64_t>(context.workspace);
  params.ticket = reinterpret_cast<std::uint32_t*>(words);
  params.tiles.source.published = params.published = reinterpret_cast<RowStats*>(words + kTicketWords);

  // A tile waits for statistics from anywhere in the rows that it covers, which must all have earlier
  // tickets.
  const TileGrid& grid = params.tiles.grid;
  const std::int64_t tiles = tile_count_of(grid);
  const std::int64_t least_lead = std::int64_t{grid.across.value} * (grid.step == kTile ? 1 : 2);
  const std::int64_t item_bytes = std::int64_t{grid.step} * kTile * size_of(args.x.dtype);
  const int per_sm = lookahead_blocks(choice.aligned && size_of(args.x.dtype) == 2);
  params.lead = static_cast<std::uint32_t>(std::min(
      std::max(least_lead, tuning::lead_bytes(args.x.cols, per_sm, sink_of(args.z)) / item_bytes), tiles));
  params.tiles.source.streams = grid.step == kTile;

  const std::int64_t blocks = std::min(tiles + params.lead, std::int64_t{per_sm} * queue.card().sm_count);
  params.tiles.start = queue.start_all_prefetching();

  // As many slots as take an item's segments in one round, if they fit.
  const int groups = kTileThreads / (args.x.cols > ShortRow::kCols ? Segment::kLanes : ShortRow::kLanes);
  const std::int64_t segments =
      numerics::ceil_div(grid.step, grid.across.value) * params.stats.segments.value;
  const int most_slots = std::clamp(fitting_slots(args, choice.aligned, per_sm), 1, kMostSlots);
  params.slots = static_cast<int>(std::min<std::int64_t>(numerics::ceil_div(segments, groups), most_slots));
  params.first_slot = kTile * kTile * staged_size(args.z, choice.aligned);
  const int shared_bytes =
      fixed_bytes(args, choice.aligned) + params.slots * slot_bytes(args, choice.aligned);

  // A kernel, since unlike a memset it lets the next one start early.
  const std::int64_t word_count = kTicketWords + args.x.rows;
  queue.launch(fill_ones_kernel(), {numerics::ceil_div(word_count, 1024), 256}, {words, word_count});
  queue.launch(choice.tiles_kernel, {blocks, kTileThreads, shared_bytes}, params);
}

bool is_aligned(const NormForward& args) {
  return all_aligned(args.x, args.gamma, args.beta, args.residual, args.sum) && aligned(args.z);
}

bool takes_rows(const Choice& choice, const NormForward& args) {
  return choice.rows && args.x.rows <= std::numeric_limits<std::int32_t>::max();
}

}  // namespace

std::unique_ptr<NormPlan> CudaEngine::plan(const NormForward& args, int sm_budget) const {
  auto plan = std::make_unique<ForwardPlan>();
  plan->aligned = choose(args, true, sm_budget);
  plan->unaligned = choose(args, false, sm_budget);
  return plan;
}

void CudaEngine::norm(const NormPlan& plan, const NormForward& args, const NormOptions& options,
                      const Context& context) const {
  if (args.x.rows == 0) {
    quantize(Values{args.x}, args.z, {}, context, {});  // For the scale_inv and the padding.
    return;
  }
  const auto& forward = static_cast<const ForwardPlan&>(plan);
  const Choice& choice = is_aligned(args) ? forward.aligned : forward.unaligned;
  const bool by_rows = takes_rows(choice, args);
  if (by_rows && !args.z.columnwise.present() && sink_of(args.z) != SinkKind::Block) {
    launch_rows(choice, *choice.rows, args, options, context);
  } else if (fits_one_tile(args)) {
    launch_one_tile(choice, args, options, context);
  } else if ((by_rows && (!choice.aligned || args.x.rows * row_bytes(args) <= tuning::two_pass_bytes())) ||
             fitting_slots(args, choice.aligned, 1) < 1) {
    NormForward statistics = args;
    statistics.z = {};
    if (by_rows) {
      launch_rows(choice, *choice.rows, statistics, options, context);
    } else {
      launch_lookahead(choose(statistics, choice.aligned, context.sm_budget), statistics, options, context);
    }
    quantize(
        Normalized{normalized_input(args), args.gamma, args.beta, args.mu, args.rsigma, options.gamma_mode},
        args.z, {}, context, {});
  } else {
    launch_lookahead(choice, args, options, context);
  }
}

bool CudaEngine::norm_and_add(const NormPlan& plan, const NormForward& args, const ConstView& addend,
                              const NormOptions& options, const Context& context) const {
  const Choice& choice = static_cast<const ForwardPlan&>(plan).aligned;
  const bool can = args.x.rows > 0 && takes_rows(choice, args) && is_aligned(args) && aligned(addend) &&
                   addend.dtype == args.x.dtype;
  if (can) launch_rows(choice, choice.rows.value(), args, options, context, addend);
  return can;
}

}  // namespace fuse8::cuda
