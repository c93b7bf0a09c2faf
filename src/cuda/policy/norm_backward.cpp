#include "cuda/policy/norms.hpp"

namespace fuse8::cuda::policy {
namespace {

constexpr int kVectorBytes = kVec * sizeof(float);

// The threads that share a row. They fix the order of summation, so they follow from the width and dtype
// alone.
struct Team {
  Staging staging;
  int held;
  int size;
};

// The smallest team that takes the row in one batch, if one can.
Team team_of(const ConstView& x) {
  const std::int64_t vectors = numerics::ceil_div(x.cols, kVec);
  for (const Staging staging : stagings(x.dtype)) {
    if (staging.lanes < 32 && vectors <= std::int64_t{staging.lanes} * staging.vectors)
      return {staging, staging.vectors, staging.lanes};
  }
  const Staging usual = usual_staging(x.dtype);
  const Staging staging =
      vectors <= std::int64_t{kStagedThreads} * usual.vectors ? usual : wide_staging(x.dtype);
  const std::int64_t warps = numerics::ceil_div(vectors, 32 * staging.vectors);
  return {staging, static_cast<int>(numerics::ceil_div(vectors, 32 * warps)),
          static_cast<int>(std::min<std::int64_t>(32 * warps, kGeneralThreads))};
}

// Teams of more than a warp need one of the 15 named barriers each, and smaller ones fill whole warps.
int usable_teams(std::int64_t teams, int size) {
  return static_cast<int>(size > 32 ? std::min<std::int64_t>(teams, 15) : teams - teams % (32 / size));
}

// About 384 threads keep memory busy, and leave registers for the reduction kernel to start beside them.
// Where a row leaves a quarter of its team's room empty, or memory is fast, they have too few bytes in
// flight, and 512 gain up to 0.07.
int staged_teams(const Card& card, const NormBackward& args, const Team& team) {
  const int size = team.size;
  const std::int64_t three_quarters = std::int64_t{size} * team.staging.vectors * kVec * 3 / 4;
  const bool is_sparse = size < 32 ? args.x.cols <= three_quarters : args.x.cols < three_quarters;
  const bool needs_more = !args.add.present() && (is_sparse || card.has_fast_memory());
  const int threads = std::max(card.tuned(Knob::BackwardThreads, needs_more ? 512 : 384), 32);
  // RMSNorm gains 0.03 by rounding up, where LayerNorm can lose as much.
  const int teams = (threads + (args.mu.present() ? size / 2 : size - 1)) / size;
  return usable_teams(std::clamp(teams, 1, kStagedThreads / size), size);
}

std::optional<Launch> staged(const Card& card, const NormBackward& args, Variant variant, const Team& team) {
  if (!can_stage(variant, team.staging) || team.size > kStagedThreads) return std::nullopt;
  const int teams = staged_teams(card, args, team);
  const int threads = teams * team.size;
  const int batch_bytes = StagedBatch(variant.dtype, team.staging, variant.aligned).bytes(args.add.present());
  const int gamma_bytes = team.size * team.staging.vectors * kVectorBytes;
  const Launch launch{
      numerics::ceil_div(args.x.rows, teams * team.staging.rows),
      team.size,
      threads / team.staging.lanes * batch_bytes + gamma_bytes + shift_bytes(threads, variant.aligned),
      teams,
      {staged_registers(team.staging, variant.aligned, args.mu.present())}};
  if (launch.shared_bytes + launch.footprint.static_shared_bytes > card.shared_limit()) return std::nullopt;
  return launch;
}

// As many teams as have room for their column sums in shared memory, or else one that has them in the
// workspace.
void choose_general(const Card& card, const ConstView& x, int team_size, Backward& choice) {
  const bool is_aligned = choice.variant.aligned;
  const std::int64_t team_bytes = 2 * numerics::ceil_div(x.cols, kVec) * kVectorBytes;
  const int room =
      card.shared_limit() - Footprint{}.static_shared_bytes - shift_bytes(kGeneralThreads, is_aligned);
  const int fitting =
      usable_teams(std::min<std::int64_t>(kGeneralThreads / team_size, room / team_bytes), team_size);
  const int teams = std::max(fitting, 1);
  choice.sums_in_shared = fitting > 0;
  choice.launch = {numerics::ceil_div(x.rows, teams), team_size,
                   static_cast<int>(fitting * team_bytes) + shift_bytes(teams * team_size, is_aligned),
                   teams};
}

// A last turn for a handful of blocks is slow, so use as few as need no more turns than all the SMs would.
// With many turns that would cost more in idle SMs than it saves.
std::int64_t blocks_for(const Card& card, std::int64_t batches, std::int64_t most) {
  if (batches <= most) return batches;
  const std::int64_t turns = numerics::ceil_div(batches, most);
  const std::int64_t even = numerics::ceil_div(batches, turns);
  return card.tuned(Knob::BackwardEven, turns <= 24 || even + 2 >= most) ? even : most;
}

// Marking the inputs to leave L2 first costs narrow rows up to 0.09, but gains wide ones up to 0.09, whose
// partial sums then stay there. RMSNorm has half the sums, which outlast fewer rows without that. With `add`,
// it loses at nearly every width.
bool streams(const Card& card, const NormBackward& args) {
  const int wide_kb = args.mu.present() || args.x.rows > 6144 ? 12 : 16;
  const bool gains = args.add.present() ? args.mu.present() && args.x.cols > 8192
                                        : args.x.cols * size_of(args.x.dtype) > wide_kb * 1024;
  return card.tuned(Knob::BackwardStreams, gains);
}

}  // namespace

Backward norm_backward(const Card& card, const NormBackward& args, int sm_budget) {
  const DType dtype = args.x.dtype;
  const bool one_dtype = args.dz.dtype == dtype && (!args.add.present() || args.add.dtype == dtype);
  const Team team = team_of(args.x);
  Backward choice{.variant = {dtype, one_dtype && all_aligned(args.x, args.dz, args.add, args.dx, args.gamma),
                              SinkKind::Floats},
                  .staging = std::nullopt,
                  .held = team.held,
                  .streams = streams(card, args),
                  .sums_in_shared = false,
                  .launch = {}};
  if (const auto launch = one_dtype ? staged(card, args, choice.variant, team) : std::nullopt) {
    choice.staging = team.staging;
    choice.launch = *launch;
  } else {
    choose_general(card, args.x, team.size, choice);
  }
  // So far it has a block for each batch.
  const std::int64_t most =
      std::min<std::int64_t>(card.sm_count, max_backward_shares(args.x.rows, sm_budget));
  choice.launch.blocks = blocks_for(card, choice.launch.blocks, most);
  return choice;
}

}  // namespace fuse8::cuda::policy
