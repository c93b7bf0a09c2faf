#include "cuda/policy/others.hpp"

#include <bit>

namespace fuse8::cuda::policy {
namespace {

static_assert(numerics::kWidestHead == 32 * kUnit, "a head fits a warp");
static_assert(2 * numerics::kWidestSpan <= kMostRotaryWarps * kBackwardSteps * numerics::kWidestHead,
              "q and k fit a block");

// It lacks the shares and the launch.
Rotary runs_of(const Heads& heads, int steps, bool takes_v) {
  const auto lanes = std::bit_ceil(static_cast<unsigned>(numerics::ceil_div(heads.size, kUnit)));
  const auto runs = [&](int count) {
    return static_cast<int>(numerics::ceil_div(std::int64_t{heads.groups} * count, steps * 32 / lanes));
  };
  const int before_v = runs(heads.queries) + runs(heads.keys);
  return {std::countr_zero(lanes),
          {0, runs(heads.queries), before_v},
          before_v + (takes_v ? runs(heads.values) : 0),
          0,
          {}};
}

Launch warps_for(const Rotary& choice, NormSpan span, int usual_warps, int static_bytes) {
  const int warps = span == NormSpan::AllHeads ? choice.runs : usual_warps;
  return {numerics::ceil_div(choice.shares * choice.runs, warps), 32, 0, warps, {128, static_bytes}};
}

}  // namespace

Rotary rotary(const RotaryForward& args) {
  Rotary choice = runs_of(args.heads, kForwardSteps, args.v.present());
  choice.shares = args.x.rows;
  // Small blocks leave an SM's registers idle for the least time between them.
  choice.launch = warps_for(choice, args.norm.span, 2, 2048);
  return choice;
}

Rotary qk_norm_backward(const Card& card, const QkNormBackward& args) {
  Rotary choice = runs_of(args.heads, kBackwardSteps, false);
  // As many shares as the card holds at once.
  const bool spans_all = args.norm.span == NormSpan::AllHeads;
  const int held = spans_all ? kMostRotaryWarps / choice.runs * card.sm_count
                             : std::max(kMostRotaryWarps * card.sm_count / choice.runs, 1);
  choice.shares = std::min<std::int64_t>(held, qk_norm_shares(args.heads, args.x.rows));
  choice.launch = warps_for(choice, args.norm.span, kMostRotaryWarps, 34 * 1024);
  return choice;
}

Launch row_losses(const ConstView& logits) { return {logits.rows, kLossThreads, 0, 1, {128}}; }

Launch total_loss() { return {1, kTotalThreads, 0, 1, {64, 18 * 1024}}; }

Launch loss_gradient(const ConstView& logits, bool is_aligned) {
  return {logits.rows * numerics::ceil_div(logits.cols, kLossPiece),
          kLossThreads,
          shift_bytes(kLossThreads, is_aligned),
          1,
          {128}};
}

// As wide as leaves each thread one round of loads, and the card a block for each SM. It sets the order of
// the sums, so it takes every card for one of 128 SMs.
Reduction reduction(const Card& card, numerics::Extent partials, int planes) {
  unsigned across = 32;
  while (across > 1 && partials.rows * across > std::int64_t{8} * kReduceThreads) across /= 2;
  while (across > 2 && partials.cols * planes < std::int64_t{across} * 4 * 128) across /= 2;
  across = std::bit_floor(std::clamp(card.tuned(Knob::ReduceAcross, across), 1U, 32U));
  const std::int64_t groups = numerics::ceil_div(partials.cols, std::int64_t{4} * across);
  return {std::countr_zero(across),
          static_cast<std::uint32_t>(groups),
          {groups * planes, kReduceThreads, 0, 1, {48, 6 * 1024}}};
}

Launch pieces(const Card& card, numerics::Extent matrix) {
  const std::int64_t count = matrix.rows * numerics::ceil_div(matrix.cols, kPiece);
  return {std::min(count, std::int64_t{8} * card.sm_count), kPieceThreads};
}

// A graph saves the host's time, and costs the card the overlap of programmatic dependent launch. Up to here
// the GEMMs are over before the host has launched the next. A chain with none has too few kernels to gain.
bool batches_launches(const Card& card, double multiplications) {
  return multiplications > 0 && card.tuned(Knob::Graphs, multiplications <= 0x1p31);
}

}  // namespace fuse8::cuda::policy
