// Both calls of cross-entropy on random data, and their check.
#pragma once

#include "fuse8/loss.hpp"
#include "harness/arena.hpp"
#include "harness/draws.hpp"

namespace fuse8::test {

LossOptions draw_loss_options(Dice& dice);

class TestLoss {
 public:
  TestLoss(Arena& arena, DType dtype, Shape shape, const LossOptions& options = {});

  [[nodiscard]] Launch forward() const;
  [[nodiscard]] Launch backward() const;
  // Runs both.
  void check() const;

  LossOptions options;
  Matrix &logits, &labels, &dloss, &loss, &log_sum_exp, &dlogits;
  Workspace workspace;
};

}  // namespace fuse8::test
