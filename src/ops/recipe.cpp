#include "fuse8/recipe.hpp"

#include <cmath>

#include "numerics/formats.hpp"
#include "ops/check_output.hpp"
#include "ops/trace.hpp"
#include "plan/select.hpp"

namespace fuse8 {

using ops::Checker;
using ops::Extent;
using ops::Mode;
using ops::Types;

void compute_scale(const ScaleFromAmax& args, const Context& context) {
  constexpr unsigned kInPlace = 1;
  Checker check("compute_scale", Mode::Call);
  check.input("amax", args.amax, Types::F32, Extent{1, args.amax.cols}, kInPlace);
  check.output("scale", args.scale, Types::F32, {1, args.amax.cols}, kInPlace);
  check.dtype("fp8", args.fp8, Types::Fp8);
  ops::check_rule(check, args.rule);
  check.finish(context);
  const ops::Trace trace(check.operation());
  plan::native_engine(check.operation(), check.device()).compute_scale(args, context);
}

void update_delayed_scales(const DelayedUpdate& args, const Context& context) {
  constexpr unsigned kHistory = 1;
  constexpr unsigned kScale = 2;
  Checker check("update_delayed_scales", Mode::Call);
  const Extent history{args.history.rows, args.history.cols};
  check.input("history", args.history, Types::F32, {}, kHistory);
  if (history.rows == 0) check.refuse("history is [0, {}], but it needs at least one row", history.cols);
  check.input("scale", args.scale, Types::F32, Extent{1, history.cols}, kScale);
  check.output("new_history", args.new_history, Types::F32, history, kHistory);
  check.output("new_scale", args.new_scale, Types::F32, {1, history.cols}, kScale);
  check.dtype("fp8", args.fp8, Types::Fp8);
  check.enumerator("choice", args.choice, AmaxChoice::MostRecent);
  if (!std::isfinite(args.margin)) check.refuse("margin is {}, but it must be finite", args.margin);
  check.finish(context);
  const ops::Trace trace(check.operation());
  const float target = numerics::largest_finite(args.fp8) * std::exp2(-args.margin);
  plan::native_engine(check.operation(), check.device()).update_delayed_scales(args, target, context);
}

}  // namespace fuse8
