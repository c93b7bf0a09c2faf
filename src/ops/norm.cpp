#include "fuse8/norm.hpp"

#include "core/workspace.hpp"
#include "ops/check_output.hpp"
#include "ops/check_source.hpp"
#include "ops/current_scaling.hpp"
#include "ops/trace.hpp"
#include "plan/select.hpp"

namespace fuse8 {
namespace {

using ops::Checker;
using ops::Extent;
using ops::kElementwise;
using ops::Mode;
using ops::Types;

// Kernels index a row in 32 bits.
constexpr std::int64_t kWidest = std::int64_t{1} << 28;

Extent check_x(Checker& check, const ConstView& x, const NormOptions& options, unsigned in_place) {
  check.enumerator("kind", options.kind, Norm::Rms);
  check.enumerator("backend", options.backend, Backend::PreferCudnn);
  check.input("x", x, Types::HighPrecision, {}, in_place);
  if (x.cols == 0 || x.cols > kWidest) {
    check.refuse("x is [{}, {}], but a norm needs from 1 to {} columns", x.rows, x.cols, kWidest);
  }
  return {x.rows, x.cols};
}

// Both overloads return the native workspace size.
std::size_t check_norm(Checker& check, const NormForward& args, const NormOptions& options, int sm_budget) {
  check.sm_budget(sm_budget);
  const Extent matrix = check_x(check, args.x, options, kElementwise);
  if (!(options.epsilon >= 0.0F)) check.refuse("epsilon is {}, but it must be 0 or more", options.epsilon);
  if (options.kind == Norm::Layer) {
    check.output("mu", args.mu, Types::F32, {1, matrix.rows});
  } else {
    check.absent("mu", args.mu.present(), "RMSNorm has no mean");
    check.absent("beta", args.beta.present(), "RMSNorm has no bias");
  }
  ops::check_weights(check, args.gamma, args.beta, options.gamma_mode, matrix.cols);
  check.output("rsigma", args.rsigma, Types::F32, {1, matrix.rows});
  if (args.residual.present() || args.sum.present()) {
    check.input("residual", args.residual, Types::HighPrecision, matrix, kElementwise);
    check.same_dtype("residual", args.residual.dtype, "x", args.x.dtype);
    check.output("sum", args.sum, Types::HighPrecision, matrix, kElementwise);
    check.same_dtype("sum", args.sum.dtype, "x", args.x.dtype);
  }
  ops::check_output(check, ops::kZ, args.z, matrix);
  return norm_forward_workspace_bytes(matrix.rows);
}

std::size_t check_norm(Checker& check, const NormBackward& args, const NormOptions& options, int sm_budget) {
  check.sm_budget(sm_budget);
  const Extent matrix = check_x(check, args.x, options, 0);
  check.input("dz", args.dz, Types::HighPrecision, matrix, kElementwise);
  if (options.kind == Norm::Layer) {
    check.input("mu", args.mu, Types::F32, Extent{1, matrix.rows});
  } else {
    check.absent("mu", args.mu.present(), "RMSNorm has no mean");
    check.absent("dbeta", args.dbeta.present(), "RMSNorm has no bias");
  }
  check.input("rsigma", args.rsigma, Types::F32, Extent{1, matrix.rows});
  ops::check_weights(check, args.gamma, {}, options.gamma_mode, matrix.cols);
  if (args.add.present()) check.input("add", args.add, Types::HighPrecision, matrix, kElementwise);
  check.output("dx", args.dx, Types::HighPrecision, matrix, kElementwise);
  check.same_dtype("dx", args.dx.dtype, "x", args.x.dtype);
  if (args.dgamma.present()) ops::check_sums(check, "dgamma", args.dgamma, args.accumulate, matrix.cols);
  if (args.dbeta.present()) ops::check_sums(check, "dbeta", args.dbeta, args.accumulate, matrix.cols);
  return norm_backward_workspace_bytes(matrix.rows, matrix.cols, sm_budget);
}

template <class Args>
std::size_t workspace_size(const Args& args, const NormOptions& options, int sm_budget) {
  Checker check("norm_workspace_size", Mode::Query);
  const std::size_t native = check_norm(check, args, options, sm_budget);
  return std::max(native, plan::cudnn_workspace_bytes(check.operation(), args, options, sm_budget));
}

template <class Args>
Backend backend(const Args& args, const NormOptions& options, const Context& context) {
  Checker check("norm_backend", Mode::Query);
  check_norm(check, args, options, context.sm_budget);
  return plan::select(check.operation(), args, options, context).backend();
}

template <class Args>
plan::Route prepare(const char* operation, const Args& args, const NormOptions& options,
                    const Context& context) {
  Checker check(operation, Mode::Call);
  const std::size_t native = check_norm(check, args, options, context.sm_budget);
  plan::Route route = plan::select(operation, args, options, context);
  check.finish(context, std::max(native, route.cudnn_workspace_bytes()));
  return route;
}

// The first pass leaves the statistics, the sum and the amax, so the second is a plain source.
void forward_with_current_scaling(const plan::Route& route, const NormForward& args,
                                  const NormOptions& options, const Context& context) {
  const Engine& engine = route.engine();
  engine.reset_amax({&args.z.amax, 1}, args.x.device, context);
  NormForward first = args;
  first.z = ops::amax_pass(args.z.amax);
  engine.norm(first, options, context);
  const Normalized normalized{.x = args.sum.present() ? ConstView(args.sum) : args.x,
                              .gamma = args.gamma,
                              .beta = args.beta,
                              .mu = args.mu,
                              .rsigma = args.rsigma,
                              .gamma_mode = options.gamma_mode};
  engine.quantize(normalized, ops::cast_pass(args.z), {}, context, {});
}

}  // namespace

void norm_forward(const NormForward& args, const NormOptions& options, const Context& context) {
  const plan::Route route = prepare("norm_forward", args, options, context);
  const ops::Trace trace("norm_forward");
  if (args.z.scaling == Scaling::Current) {
    forward_with_current_scaling(route, args, options, context);
  } else {
    route.run(args, options, context);
  }
}

void norm_backward(const NormBackward& args, const NormOptions& options, const Context& context) {
  const plan::Route route = prepare("norm_backward", args, options, context);
  const ops::Trace trace("norm_backward");
  route.run(args, options, context);
}

std::size_t norm_workspace_size(const NormForward& args, const NormOptions& options, int sm_budget) {
  return workspace_size(args, options, sm_budget);
}

std::size_t norm_workspace_size(const NormBackward& args, const NormOptions& options, int sm_budget) {
  return workspace_size(args, options, sm_budget);
}

Backend norm_backend(const NormForward& args, const NormOptions& options, const Context& context) {
  return backend(args, options, context);
}

Backend norm_backend(const NormBackward& args, const NormOptions& options, const Context& context) {
  return backend(args, options, context);
}

}  // namespace fuse8
