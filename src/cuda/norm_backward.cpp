// Plans and launches norm backward: the staged kernel where it applies, and otherwise the general one.
#include <optional>

#include "cuda/describe.hpp"
#include "cuda/engine.hpp"

namespace fuse8::cuda {
namespace {

struct Launch {
  Kernel<NormBackwardParams> kernel;
  int teams = 0;
  int batch_rows = 0;
  int shared_bytes = 0;
  bool needs_both_partials = false;
  bool sums_in_shared = false;
};

struct BackwardPlan : NormPlan {
  tuning::BackwardTeam team{};
  int sms = 0;
  Launch aligned;
  Launch unaligned;
};

constexpr int kVectorBytes = kVec * sizeof(float);
// The kernels' own static shared memory.
constexpr int kReservedBytes = 2048;

// Teams of more than a warp need one of the 15 named barriers each; half-warp teams come in pairs.
int usable_teams(std::int64_t teams, int team_size) {
  return static_cast<int>(team_size > 32    ? std::min<std::int64_t>(teams, 15)
                          : team_size == 16 ? teams / 2 * 2
                                            : teams);
}

std::optional<Launch> staged_launch(const NormBackward& args, bool is_aligned,
                                    const tuning::BackwardTeam& team, const Card& card) {
  const Kernel<NormBackwardParams> kernel =
      staged_backward_kernel({args.x.dtype, is_aligned, SinkKind::Floats}, team.staging, args.mu.present());
  if (kernel.function == nullptr || team.size > kStagedThreads) return std::nullopt;
  const StagedBatch batch(args.x.dtype, team.staging, is_aligned);
  const int teams = usable_teams(tuning::backward_teams(team.size), team.size);
  const int threads = teams * team.size;
  const int batch_bytes = threads / batch.lanes * batch.bytes(args.add.present());
  const int other_bytes = team.size * batch.vectors * kVectorBytes + shift_bytes(threads, is_aligned);
  if (batch_bytes + other_bytes + kReservedBytes > shared_limit(card)) return std::nullopt;
  return Launch{kernel, teams, teams * batch.rows, batch_bytes + other_bytes};
}

Launch general_launch(const NormBackward& args, bool is_aligned, int team_size, const Card& card) {
  const Kernel<NormBackwardParams> kernel =
      general_backward_kernel({args.x.dtype, is_aligned, SinkKind::Floats});
  const std::int64_t team_bytes = 2 * numerics::ceil_div(args.x.cols, kVec) * kVectorBytes;
  const std::int64_t fitting =
      (shared_limit(card) - kReservedBytes - shift_bytes(kGeneralThreads, is_aligned)) / team_bytes;
  const int teams = usable_teams(std::min<std::int64_t>(kGeneralThreads / team_size, fitting), team_size);
  if (teams == 0) return {kernel, 1, 1, shift_bytes(team_size, is_aligned), true, false};
  return {kernel, teams,
          teams,  static_cast<int>(teams * team_bytes) + shift_bytes(teams * team_size, is_aligned),
          true,   true};
}

}  // namespace

std::unique_ptr<NormPlan> CudaEngine::plan(const NormBackward& args, int sm_budget) const {
  const Card& gpu = card(args.x.device);
  auto plan = std::make_unique<BackwardPlan>();
  plan->team = tuning::backward_team(args.x.cols, args.x.dtype);
  plan->sms = sm_budget > 0 ? std::min(sm_budget, gpu.sm_count) : gpu.sm_count;
  plan->aligned = plan->unaligned = general_launch(args, false, plan->team.size, gpu);
  if (args.dz.dtype == args.x.dtype && (!args.add.present() || args.add.dtype == args.x.dtype)) {
    plan->aligned =
        staged_launch(args, true, plan->team, gpu).value_or(general_launch(args, true, plan->team.size, gpu));
    plan->unaligned = staged_launch(args, false, plan->team, gpu).value_or(plan->unaligned);
  }

  return plan;
}

void CudaEngine::norm(const NormPlan& plan, const NormBackward& args, const NormOptions& options,
                      const Context& context) const {
  const auto& backward = static_cast<const BackwardPlan&>(plan);
  const Launch& launch =
      all_aligned(args.x, args.dz, args.add, args.dx, args.gamma) ? backward.aligned : backward.unaligned;
  const std::int64_t rows = args.x.rows;
  const std::int64_t blocks = tuning::backward_blocks(
      numerics::ceil_div(rows, launch.batch_rows),
      std::min(std::int64_t{backward.sms}, max_backward_shares(rows, context.sm_budget)));

  const Queue queue(args.x.device, context);
  NormBackwardParams params{
      .x = to_in(args.x),
      .dz = to_in(args.dz),
      .add = to_in(args.add),
      .dx = to_out(args.dx),
      .mu = static_cast<const float*>(args.mu.data),
      .rsigma = static_cast<const float*>(args.rsigma.data),
      .weights = to_weights(args.gamma, {}, options.gamma_mode),
      .rows = rows,
      .cols = static_cast<int>(args.x.cols),
      .inverse_cols = static_cast<float>(1.0 / static_cast<double>(args.x.cols)),
      .held = backward.team.held,
      .x_dtype = args.x.dtype,
      .dz_dtype = args.dz.dtype,
      .add_dtype = args.add.dtype,
      .streams = tuning::backward_streams(args.x.cols, args.x.dtype, args.mu.present(), args.add.present()),
      .sums_in_shared = launch.sums_in_shared,
      .noop = context.noop};
  ReduceParams sums{.accumulate = args.accumulate, .rows = blocks, .cols = args.x.cols, .noop = context.noop};
  for (const int which : {0, 1}) {
    const View& out = which == 0 ? args.dgamma : args.dbeta;
    float* partials = workspace_start<float>(context.workspace) + which * blocks * partial_pitch(args.x.cols);
    if (out.present() || launch.needs_both_partials) params.partials[which] = partials;
    if (out.present()) sums.planes[sums.plane_count++] = {partials, out.data, out.dtype};
  }

  if (blocks > 0)
    queue.launch(launch.kernel, {blocks, backward.team.size, launch.shared_bytes, launch.teams}, params);
  reduce_columns(queue, sums);
}

}  // namespace fuse8::cuda
