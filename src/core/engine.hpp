// What a native back end offers. The arguments have been validated, and no scaling is `Current`: the layer
// above turns that into `reset_amax`, a pass with only an amax, and a pass with `FromAmax`.
//
// Every function honours `context.noop`. Without elements, a call still writes a per-tensor scale_inv, scale
// padding and column sums (as zeros), and leaves the amax alone.
#pragma once

#include <span>

#include "fuse8/loss.hpp"
#include "fuse8/norm.hpp"
#include "fuse8/quantize.hpp"
#include "fuse8/recipe.hpp"
#include "fuse8/rotary.hpp"
#include "fuse8/transpose.hpp"
#include "numerics/guesses.hpp"

namespace fuse8 {

// For a cast that will probably be skipped, by its noop flag or because the guess that it checks was good.
// Its launch is shaped to cost little then.
struct Doubt {
  bool unlikely = false;
  numerics::GuessCheck check{};
};

// What a reduction makes of the rows. Each of its results is optional.
struct LossTotals {
  ConstView labels{};
  const float* losses = nullptr;  // One for each label.
  float* loss = nullptr;
  float* count = nullptr;  // Of the rows that are not ignored.
};

class Engine {
 public:
  virtual ~Engine() = default;

  // `dbias.out` may be absent, here and in `transpose`.
  virtual void quantize(const Source& source, const Output& out, const ColumnSums& dbias,
                        const Context& context, const Doubt& doubt) const = 0;
  virtual void quantize_many(std::span<const ConstView> inputs, std::span<const Output> outputs,
                             const Context& context, const Doubt& doubt) const = 0;
  virtual void transpose(const ConstView& x, const float* scale_inv, const View& out, const ColumnSums& dbias,
                         const Context& context) const = 0;
  virtual void swap_first_dims(const ConstView& x, std::int64_t first, std::int64_t second, const View& out,
                               const Context& context) const = 0;

  virtual void reset_amax(std::span<float* const> amaxes, Device device, const Context& context) const = 0;
  virtual void compute_scale(const ScaleFromAmax& args, const Context& context) const = 0;
  // `target` is the FP8 format's largest value, less the margin.
  virtual void update_delayed_scales(const DelayedUpdate& args, float target,
                                     const Context& context) const = 0;

  virtual void norm(const NormForward& args, const NormOptions& options, const Context& context) const = 0;
  virtual void norm(const NormBackward& args, const NormOptions& options, const Context& context) const = 0;
  // Stores the sum of a high-precision z and `addend`, if one kernel can. Otherwise it does nothing.
  [[nodiscard]] virtual bool norm_and_add(const NormForward& /*args*/, const ConstView& /*addend*/,
                                          const NormOptions& /*options*/, const Context& /*context*/) const {
    return false;
  }

  virtual void rotary(const RotaryForward& args, const Context& context) const = 0;
  virtual void qk_norm_backward(const QkNormBackward& args, const Context& context) const = 0;

  // Only `total_loss` heeds the reduction: the others have a `loss` or `dloss` for each row. A `dloss` that
  // is left out is 1, and it is divided by `*count` if that is given. There is at least one row.
  virtual void row_losses(const LossForward& args, const LossOptions& options,
                          const Context& context) const = 0;
  virtual void total_loss(const LossTotals& args, const LossOptions& options,
                          const Context& context) const = 0;
  virtual void loss_gradient(const LossBackward& args, const float* count, const LossOptions& options,
                             const Context& context) const = 0;
};

}  // namespace fuse8
