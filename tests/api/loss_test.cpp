// Cross-entropy against FP64, and at its edges.
#include <gmock/gmock.h>

#include "harness/dense.hpp"
#include "harness/losses.hpp"
#include "harness/target.hpp"

namespace fuse8::test {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::IsNan;
using ::testing::ThrowsMessage;

class Loss : public OnTarget {};
FUSE8_RUN_ON(Loss, Target::Cpu, Target::Cuda);

TEST_P(Loss, RandomCallsMatchFp64) {
  run_draws(150, [](Dice& dice) {
    const Index classes = dice.one_in(2) ? dice.between(2, 300) : dice.pick({64, 8192, 8200, 16384, 50257});
    const Shape shape{dice.between(dice.one_in(20) ? 0 : 2, classes > 300 ? 6 : 1100), classes};
    const Trace trace(describe(shape));
    Arena arena(device(), {dice.pick({Layout{}, Layout{}, Layout{.offset = 1}, Layout{16, 16}})});
    TestLoss(arena, dice.pick(kHighPrecision), shape, draw_loss_options(dice)).check();
    arena.expect_intact();
  });
}

TEST_P(Loss, AlignmentChangesNoBit) {
  expect_same_bits_in_any_layout(device(), [](Arena& arena) {
    TestLoss(arena, DType::BF16, {7, 8208}, {.label_smoothing = 0.1F}).check();
    return arena.snapshot();
  });
}

TEST_P(Loss, TheGradientMayReplaceTheLogits) {
  for (const Index classes : {1001, 9000}) {
    Arena arena(device());
    const TestLoss loss(arena, DType::BF16, {9, classes});
    loss.check();
    cross_entropy_backward({loss.logits.view(), loss.labels.view(), loss.log_sum_exp.view(),
                            loss.dloss.view(), loss.logits.view()},
                           {}, {.workspace = loss.workspace});
    expect_codes(loss.logits, loss.dlogits.codes());
    loss.logits.expect_guards_intact();
  }
}

TEST_P(Loss, WithEveryLabelIgnoredTheMeanIsNanAndItsGradientZero) {
  Arena arena(device());
  const TestLoss loss(arena, DType::BF16, {5, 40});
  loss.labels.set_codes({static_cast<std::uint32_t>(-100)});
  loss.forward()({});
  loss.backward()({});
  EXPECT_THAT(loss.loss.values(), Each(IsNan()));
  EXPECT_THAT(loss.dlogits.values(), Each(0.0));
}

TEST_P(Loss, MaskedClassesCountForNothingAndNanShows) {
  Arena arena(device());
  const TestLoss loss(arena, DType::F32, {2, 9000}, {.reduction = Reduction::None});
  loss.logits.set({-HUGE_VAL}).set_element(0, 8999, 3).set_element(0, 8500, 3).set_element(1, 5, NAN);
  loss.labels.set_codes({8999});
  loss.forward()({});
  EXPECT_NEAR(loss.loss.values()[0], std::log(2.0), 1e-6);
  EXPECT_THAT(loss.loss.values()[1], IsNan());
}

TEST_P(Loss, ALabelThatIsNoClassReadsNothing) {
  for (const int label : {40, -1, 1 << 30}) {
    Arena arena(device());
    const TestLoss loss(arena, DType::BF16, {1, 40});
    loss.labels.set_codes({static_cast<std::uint32_t>(label)});
    if (device().is_cuda()) {
      loss.forward()({});
      loss.backward()({});
      EXPECT_THAT(loss.loss.values(), Each(IsNan()));
      EXPECT_THAT(loss.dlogits.values(), Each(IsNan()));
    } else {
      EXPECT_THAT([&] { loss.forward()({}); },
                  ThrowsMessage<ArgumentError>(HasSubstr("must be from 0 to 39")));
      arena.expect_nothing_written();
    }
  }
}

TEST_P(Loss, RefusesBadOptions) {
  for (const auto& [options, message] : {std::pair{LossOptions{.label_smoothing = 2}, "label_smoothing is 2"},
                                         {LossOptions{.logit_scale = NAN}, "logit_scale is nan"},
                                         {LossOptions{.soft_cap = -1}, "soft_cap is -1"}}) {
    Arena arena(device());
    const Launch launch = TestLoss(arena, DType::BF16, {3, 40}, options).forward();
    EXPECT_THAT([&] { launch({}); }, ThrowsMessage<ArgumentError>(HasSubstr(message)));
    arena.expect_nothing_written();
  }
}

}  // namespace
}  // namespace fuse8::test
