#include <bit>
#include <utility>

#include "cuda/policy/norms.hpp"
#include "cuda/policy/tiles.hpp"

namespace fuse8::cuda::policy {
namespace {

// Rows wait for their statistics with nothing in flight, so this gains up to 0.08. With fast memory, the
// nearer one gains FP8 rows 0.01 more.
Reach row_reach(const Card& card) { return {card.has_fast_memory() ? 2048 : 3072, 0}; }

// The fewest lanes that hold the row with so many vectors each.
RowGeometry split(std::int64_t cols, int vectors) {
  const auto threads = static_cast<std::uint32_t>(numerics::ceil_div(cols, std::int64_t{kVec} * vectors));
  const std::uint32_t lanes = std::bit_ceil(std::clamp(threads, 4U, 32U));
  return {static_cast<int>(lanes), vectors,
          Divisor(static_cast<std::uint32_t>(numerics::ceil_div(threads, lanes)))};
}

// A lane takes as long with empty vectors as with full ones, and its fixed work is worth about one.
std::int64_t cost_of(const RowGeometry& geometry) {
  return std::int64_t{geometry.threads()} * (geometry.vectors + 1);
}

bool can_merge(const RowGeometry& geometry) {
  return std::cmp_less_equal(geometry.segments.value, most_segments(geometry.vectors));
}

RowGeometry geometry_of(const Card& card, std::int64_t cols, DType dtype) {
  if (cols <= kTile) return {cols <= 8 * kVec ? 8 : 16, 1, Divisor(1)};
  if (const int most = card.tuned(Knob::TwoSegments, -1); most >= 0)
    return split(cols, most > 0 ? kMostVectors : kFewestVectors);
  RowGeometry best = split(cols, kMostVectors);
  // An SM has registers for just two rows of 10 or 11 such warps, which is too few warps by up to 0.03.
  if (const RowGeometry other = split(cols, kFewestVectors); best.segments.value >= 10 && can_merge(other))
    return other;
  for (int vectors = kMostVectors - 1; vectors >= kFewestVectors; --vectors) {
    const RowGeometry other = split(cols, vectors);
    // F32, and a width that is never aligned, take twice the registers and lose up to 0.15 with the most.
    const bool is_too_heavy = (dtype == DType::F32 || cols % kVec != 0) && best.vectors == kMostVectors;
    // More warps with the same room gain a short grid up to 0.1, unless they fit an SM badly.
    const bool fits_well = other.segments.value < 10 || other.segments.value % 4 == 0;
    const bool is_as_full = fits_well && other.threads() * vectors <= best.threads() * best.vectors;
    if (can_merge(other) && (is_too_heavy || is_as_full || cost_of(other) <= cost_of(best))) best = other;
  }
  return best;
}

std::int64_t row_bytes(const NormForward& args) { return args.x.cols * size_of(args.x.dtype); }
int input_count(const NormForward& args) { return args.sum.present() ? 2 : 1; }
bool is_packed(Variant variant) { return variant.aligned && size_of(variant.dtype) == 2; }

int registers_of(const Forward& choice) {
  return row_registers(choice.variant.aligned, is_packed(choice.variant), choice.hold,
                       choice.geometry.vectors);
}

// The threads that an SM has registers for. Each quarter of it has 16K, for whole warps.
int resident_threads(const Forward& choice) { return 16384 / 32 / registers_of(choice) * 128; }

// The calls for which the row kernel has code with no branches.
bool is_usual(const NormForward& args, GammaMode gamma_mode, const ConstView& addend) {
  const View& z = args.z.rowwise;
  const bool has_amax = args.z.amax != nullptr;
  const bool has_usual_weights =
      args.gamma.dtype == args.x.dtype && args.beta.present() == args.mu.present() &&
      (gamma_mode == GammaMode::Plain || (gamma_mode == GammaMode::ZeroCentered && !args.mu.present()));
  const bool is_like_x = z.present() && z.dtype == args.x.dtype && !has_amax;
  if (addend.present()) return has_usual_weights && is_like_x && !args.mu.present();
  return has_usual_weights && (is_like_x || (z.present() ? z.dtype == DType::E4M3 : has_amax));
}

Forward rows(const Card& card, const NormForward& args, Forward choice) {
  const int lanes = choice.geometry.threads();
  const std::int64_t wave = std::int64_t{resident_threads(choice)} * card.sm_count;
  // The blocks of one nearly full wave all queue for the amax at once, so half as many gain 0.03.
  const bool queues =
      args.z.amax != nullptr && args.x.rows * lanes <= wave && 5 * args.x.rows * lanes > 4 * wave;
  const unsigned threads = std::clamp(card.tuned(Knob::RowBlock, queues ? 256U : 128U), 32U, 512U);
  const int thread_rows = std::max(static_cast<int>(std::bit_floor(threads)) / lanes, 1);
  const int block_rows = thread_rows * rows_held(choice.hold);
  const std::int64_t blocks = numerics::ceil_div(args.x.rows, block_rows);
  int per_sm = resident_threads(choice) / (lanes * thread_rows);
  int shared_bytes = shift_bytes(lanes * thread_rows, choice.variant.aligned);
  // A part of a wave would crowd onto the SMs that the last kernel leaves first, and lose up to 0.1. So its
  // blocks ask for more shared memory than they need, though never for so much that the kernel must opt in.
  if (const std::int64_t share = numerics::ceil_div(blocks, card.sm_count) + 1; share > 3 && share < per_sm) {
    per_sm = static_cast<int>(share);
    shared_bytes = std::max(shared_bytes, card.shared_limit() / (per_sm + 1));
  }
  choice.kernel = NormKernel::Rows;
  choice.launch = {
      blocks,
      lanes,
      shared_bytes,
      thread_rows,
      {registers_of(choice)},
      prefetch(card, blocks, per_sm, block_rows * row_bytes(args) * input_count(args), row_reach(card))};
  return choice;
}

// A thread for each vector is quicker for as long as all the rows are on the card at once.
bool has_few_rows(const Card& card, const NormForward& args) {
  return args.z.rowwise.present() && !args.sum.present() && args.x.cols > kTile &&
         args.x.cols <= std::int64_t{kMostFewRowThreads} * kVec &&
         args.x.rows <= card.tuned(Knob::FewRows, 2 * card.sm_count);
}

Forward few_rows(const NormForward& args, Forward choice) {
  choice.kernel = NormKernel::FewRows;
  choice.launch = {.blocks = args.x.rows,
                   .threads = static_cast<int>(numerics::round_up(args.x.cols / kVec, 32)),
                   .footprint = {64, kMostFewRowThreads * kVec * size_of(args.x.dtype) + 2048},
                   .prefetch = kEachItsOwn};
  return choice;
}

Forward one_tile(const Card& card, const NormForward& args, Forward choice) {
  choice.kernel = NormKernel::OneTile;
  choice.streams_sum = true;
  choice.tiles_stream = choice.streams;
  choice.grid = tile_grid(card, {args.x.rows, args.x.cols}, {}, args.x.dtype, false);
  choice.launch = tile_launch(choice.grid.down, args.z, choice.variant.aligned);
  choice.launch.prefetch =
      prefetch(card, choice.grid.down, 2, kTile * row_bytes(args) * input_count(args), row_reach(card));
  return choice;
}

// How far the statistics run ahead of the tiles, in bytes of input. Less, and tiles wait; more, and rows
// leave L2 before their tiles read them. Block scales from a lone block on each SM gain 0.03 with less.
std::int64_t lead_bytes(const Card& card, std::int64_t cols, bool is_slow) {
  const int wide_kb = cols >= 12288 || card.has_fast_memory() ? 9216 : 7680;
  const int kb = is_slow ? (cols <= 4096 ? 4096 : 6144) : (cols <= 4096 ? 6144 : wide_kb);
  return card.tuned<std::int64_t>(Knob::LeadKb, kb) * 1024;
}

// Two passes where shared memory has no room for a warp's slots beside the stage.
Forward lookahead(const Card& card, const NormForward& args, Forward choice) {
  const auto [dtype, is_aligned, sink, activations, in_groups] = choice.variant;
  const RowGeometry& geometry = choice.geometry;
  const TileGrid grid = tile_grid(card, {args.x.rows, args.x.cols}, args.z, dtype, is_aligned);
  const int per_sm = lookahead_blocks(is_packed(choice.variant));
  Launch launch = tile_launch(0, args.z, is_aligned);
  launch.footprint = {256 / per_sm, (sink == SinkKind::Block ? 25 : 4) * 1024};

  const int slot_bytes =
      input_count(args) * staged_bytes(geometry.segment_cols(), size_of(dtype), is_aligned);
  const int in_warp = 32 / geometry.lanes;
  const int in_block = kTileThreads / geometry.lanes;
  const auto fitting = [&](int blocks) {
    const int room =
        card.shared_limit() / blocks - launch.footprint.static_shared_bytes - launch.shared_bytes;
    const int slots = std::min(room / slot_bytes, kMostSlots);
    return slots - slots % in_warp;
  };
  if (fitting(1) < in_warp) return choice;
  // All of an item's segments in one round if they fit, or else the same number for each warp.
  const std::int64_t wanted =
      numerics::round_up(numerics::ceil_div(grid.step, grid.across.value) * geometry.segments.value, in_warp);
  const int most = std::max(fitting(per_sm), std::min(fitting(1), in_block / 2));
  const int slots = wanted <= most    ? static_cast<int>(wanted)
                    : most < in_block ? most
                                      : most - most % in_block;

  // A tile waits for statistics from anywhere in the rows that it covers, which must all have earlier
  // tickets.
  const std::int64_t least_lead = std::int64_t{grid.across.value} * (grid.step == kTile ? 1 : 2);
  const std::int64_t usual_lead = lead_bytes(card, args.x.cols, per_sm == 1 && sink == SinkKind::Block) /
                                  (std::int64_t{grid.step} * kTile * size_of(dtype));
  const std::int64_t lead = std::min(std::max(least_lead, usual_lead), tile_count(grid));

  launch.blocks = std::min(tile_count(grid) + lead, std::int64_t{per_sm} * card.sm_count);
  launch.shared_bytes += slots * slot_bytes;
  launch.prefetch = kEachItsOwn;
  choice.kernel = NormKernel::Lookahead;
  choice.streams_sum = false;
  choice.launch = launch;
  choice.grid = grid;
  choice.tiles_stream = grid.step == kTile;
  choice.lookahead = {slots, stage_bytes(args.z, is_aligned), static_cast<std::uint32_t>(lead)};
  return choice;
}

}  // namespace

Forward norm_forward(const Card& card, const NormForward& args, GammaMode gamma_mode, int sm_budget,
                     const ConstView& addend) {
  const bool is_aligned =
      all_aligned(args.x, args.gamma, args.beta, args.residual, args.sum, addend) && aligned(args.z);
  const RowGeometry geometry = geometry_of(card, args.x.cols, args.x.dtype);
  // After a residual add only the sum can be wanted again, and that only by a second pass.
  const Forward choice{.kernel = NormKernel::TwoPasses,
                       .variant = {args.x.dtype, is_aligned, sink_of(args.z)},
                       .geometry = geometry,
                       .hold = args.x.cols <= kTile  ? RowHold::SeveralRows
                               : geometry.lanes < 32 ? RowHold::ShortRow
                                                     : RowHold::Segment,
                       .streams = args.sum.present(),
                       .streams_sum = has_data(args.z),
                       .is_usual = is_usual(args, gamma_mode, addend)};

  // The row kernel has no loop over rows, which would cost it a fifth of its speed, so its grid cannot be
  // capped.
  const bool by_rows = (sm_budget == 0 || sm_budget >= card.sm_count) && can_merge(geometry) &&
                       geometry.threads() <= resident_threads(choice) && args.x.rows <= kMostBlocks;
  if (by_rows && !args.z.columnwise.present() && sink_of(args.z) != SinkKind::Block) {
    return is_aligned && !addend.present() && has_few_rows(card, args) ? few_rows(args, choice)
                                                                       : rows(card, args, choice);
  }
  if (args.x.cols <= kTile) return one_tile(card, args, choice);
  // Up to here the input stays in L2, and two passes beat the lookahead kernel, whose lead would be most of
  // its work: 0.68 against 0.55 at 8 MB, and 0.68 against 0.77 at 32 MB.
  const bool is_small =
      args.x.rows * row_bytes(args) <= card.tuned<std::int64_t>(Knob::TwoPassKb, 20480) * 1024;
  return by_rows && (is_small || !is_aligned) ? choice : lookahead(card, args, choice);
}

}  // namespace fuse8::cuda::policy
