// Scales from maxima. There is one value for each tensor, so threads would not pay.
#include "cpu/operations.hpp"
#include "cpu/runs.hpp"
#include "numerics/scales.hpp"

namespace fuse8::cpu {
namespace {

float choose_amax(const DelayedUpdate& args, Index tensor) {
  if (args.choice == AmaxChoice::MostRecent) return float_at(args.history, 0, tensor);
  float amax = 0.0F;
  for (Index k = 0; k < args.history.rows; ++k)
    amax = numerics::at_least(float_at(args.history, k, tensor), amax);
  return amax;
}

// Each entry is read before it is written, so this works in place.
void roll_history(const DelayedUpdate& args, Index tensor) {
  const Index last = args.history.rows - 1;
  const float newest = float_at(args.history, 0, tensor);
  for (Index k = 1; k < last; ++k)
    float_at(args.new_history, k, tensor) = float_at(args.history, k + 1, tensor);
  float_at(args.new_history, last, tensor) = newest;
  float_at(args.new_history, 0, tensor) = 0.0F;
}

}  // namespace

void run_compute_scale(const ScaleFromAmax& args) {
  for (Index tensor = 0; tensor < args.amax.cols; ++tensor) {
    float_at(args.scale, 0, tensor) =
        numerics::scale_from_amax(float_at(args.amax, 0, tensor), args.fp8, args.rule, numerics::kFloatMax);
  }
}

void run_delayed_update(const DelayedUpdate& args, float target) {
  for (Index tensor = 0; tensor < args.history.cols; ++tensor) {
    float_at(args.new_scale, 0, tensor) =
        numerics::delayed_scale(choose_amax(args, tensor), float_at(args.scale, 0, tensor), target);
    roll_history(args, tensor);
  }
}

}  // namespace fuse8::cpu
