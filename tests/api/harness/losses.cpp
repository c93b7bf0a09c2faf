#include "harness/losses.hpp"

#include "harness/dense.hpp"
#include "support/loss_reference.hpp"

namespace fuse8::test {

LossOptions draw_loss_options(Dice& dice) {
  return {.reduction = dice.pick({Reduction::None, Reduction::Sum, Reduction::Mean}),
          .label_smoothing = dice.pick({0.0F, 0.0F, 0.1F, 1.0F}),
          .logit_scale = dice.pick({1.0F, 1.0F, 0.3F, -2.0F}),
          .soft_cap = dice.pick({0.0F, 0.0F, 3.0F, 30.0F})};
}

TestLoss::TestLoss(Arena& arena, DType dtype, Shape shape, const LossOptions& chosen)
    : options(chosen),
      logits(arena.input("logits", dtype, shape).randomize(1, {.center = 3, .spread = 20})),
      labels(set_labels(arena.input("labels", DType::I64, {shape.rows, 1}), shape.cols)),
      dloss(arena.input("dloss", DType::F32, {options.reduction == Reduction::None ? shape.rows : 1, 1})
                .randomize(2, {.center = 900, .spread = 100})),
      loss(arena.output("loss", DType::F32, dloss.shape())),
      log_sum_exp(arena.output("log_sum_exp", DType::F32, {1, shape.rows})),
      dlogits(arena.output("dlogits", dtype, shape)),
      workspace(arena.workspace(cross_entropy_workspace_size(shape.rows))) {}

Launch TestLoss::forward() const {
  return [*this](Context context) {
    context.workspace = workspace;
    cross_entropy_forward({logits.view(), labels.view(), loss.view(), log_sum_exp.view()}, options, context);
  };
}

Launch TestLoss::backward() const {
  return [*this](Context context) {
    context.workspace = workspace;
    cross_entropy_backward({logits.view(), labels.view(), log_sum_exp.view(), dloss.view(), dlogits.view()},
                           options, context);
  };
}

void TestLoss::check() const {
  forward()({});
  backward()({});
  const auto wanted = reference::cross_entropy(to_dense(logits), to_dense(labels), options, to_dense(dloss));
  EXPECT_LT(distance(loss, wanted.loss), 2e-5);
  EXPECT_LT(distance(dlogits, wanted.dlogits), 2 * rounding_distance(dlogits.dtype()));
}

}  // namespace fuse8::test
