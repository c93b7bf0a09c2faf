// The host side of the CUDA back end. Each family of operations has a file of its own.
#pragma once

#include <span>

#include "core/engine.hpp"
#include "cuda/runtime.hpp"

namespace fuse8::cuda {

class CudaEngine final : public Engine {
 public:
  void quantize(const Source& source, const Output& out, const ColumnSums& dbias, const Context& context,
                const Doubt& doubt) const override;
  void quantize_many(std::span<const ConstView> inputs, std::span<const Output> outputs,
                     const Context& context, const Doubt& doubt) const override;
  void transpose(const ConstView& x, const float* scale_inv, const View& out, const ColumnSums& dbias,
                 const Context& context) const override;
  void swap_first_dims(const ConstView& x, std::int64_t first, std::int64_t second, const View& out,
                       const Context& context) const override;

  void reset_amax(std::span<float* const> amaxes, Device device, const Context& context) const override;
  void compute_scale(const ScaleFromAmax& args, const Context& context) const override;
  void update_delayed_scales(const DelayedUpdate& args, float target, const Context& context) const override;

  void norm(const NormForward& args, const NormOptions& options, const Context& context) const override;
  void norm(const NormBackward& args, const NormOptions& options, const Context& context) const override;
  [[nodiscard]] bool norm_and_add(const NormForward& args, const ConstView& addend,
                                  const NormOptions& options, const Context& context) const override;

  void rotary(const RotaryForward& args, const Context& context) const override;
  void qk_norm_backward(const QkNormBackward& args, const Context& context) const override;

  void row_losses(const LossForward& args, const LossOptions& options, const Context& context) const override;
  void total_loss(const LossTotals& args, const LossOptions& options, const Context& context) const override;
  void loss_gradient(const LossBackward& args, const float* count, const LossOptions& options,
                     const Context& context) const override;
};

// Sums `rows` rows of partials into each plane's output. `params` lacks only its launch choices.
void reduce_columns(const Queue& queue, ReduceParams params);

// The second step of a dbias, whose partials have one row for each row of tiles.
void finish_dbias(const Queue& queue, const ColumnSums& dbias, std::int64_t tile_rows, const float* factor,
                  const Context& context);

}  // namespace fuse8::cuda
