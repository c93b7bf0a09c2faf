#include "harness/random_specs.hpp"

#include <algorithm>

namespace fuse8::test {
namespace {

constexpr Scaling kScalings[] = {Scaling::PerTensor, Scaling::PerTensor, Scaling::Current, Scaling::FromAmax,
                                 Scaling::Block1D,   Scaling::Block2D,   Scaling::MXFP8,   Scaling::MXFP8_2D};

// The reference's time goes with the elements. The rare large call has more rows or tiles than a card holds.
Index draw_element_limit(Dice& dice) { return dice.one_in(100) ? 2000000 : 100000; }

// A third of the unaligned calls have whole vectors too, so that a pointer or a stride alone decides.
Index fit_width(Dice& dice, Index cols, bool aligned) {
  return aligned || dice.one_in(3) ? (cols + 7) / 8 * 8 : cols;
}

Index draw_extent(Dice& dice) {
  if (dice.one_in(2)) return dice.one_in(2) ? dice.any_size(64) : dice.between(1, 280);
  const Index edge = dice.pick({8, 32, 64, 128, 128, 256});
  return edge + dice.between(-1, 1);
}

NormOptions draw_norm_options(Dice& dice) {
  return {.kind = dice.pick(kNorms),
          .epsilon = dice.pick({1e-5F, 1e-6F, 0.25F}),
          .gamma_mode = dice.pick(kGammaModes),
          .backend = Backend::Native};
}

// A far mean gets no runs of zeros: they would spoil the pivot, for which the bounds leave no room.
Distribution draw_rows(Dice& dice, DType dtype, Specials specials) {
  if (dtype == DType::F32 && specials == Specials::None && dice.one_in(4)) return {.center = 4000};
  return {.center = dice.pick({0.0F, 1.0F, -1.0F})};
}

}  // namespace

Placement draw_placement(Dice& dice, bool aligned) {
  constexpr int kLayouts = 17;  // More than any one call has buffers.
  const bool strided = dice.one_in(2);
  const Index unit = aligned ? 16 : 1;
  Placement placement;
  for (int k = 0; k < kLayouts; ++k) {
    Layout layout;
    if (dice.one_in(2)) layout.offset = unit * dice.between(1, 17);
    if (strided && dice.one_in(2)) layout.gap = unit * dice.between(1, aligned ? 2 : 9);
    placement.in_turn.push_back(layout);
  }
  return placement;
}

Shape draw_shape(Dice& dice, bool aligned) {
  Shape shape{draw_extent(dice), draw_extent(dice)};
  if (dice.one_in(8)) {
    const Index limit = draw_element_limit(dice);
    shape.cols = dice.any_size(20000);
    shape.rows = dice.between(1, std::min<Index>(limit / shape.cols, 8000));
  }
  shape.cols = fit_width(dice, shape.cols, aligned);
  if (dice.one_in(30)) (dice.one_in(4) ? shape.cols : shape.rows) = 0;
  return shape;
}

Shape draw_norm_shape(Dice& dice, bool aligned) {
  Index cols = dice.any_size(70000);
  if (dice.one_in(2)) {
    cols = dice.pick({128, 128, 256, 512, 512, 1024, 2048, 4096, 8192, 16384, 20480, 28672, 32768});
    cols += dice.pick({-8, -1, 0, 1, 8});
  }
  cols = fit_width(dice, cols, aligned);
  if (dice.one_in(30)) return {0, cols};
  const Index most = std::clamp<Index>(draw_element_limit(dice) / cols, 2, 20000);
  const Index rows = dice.one_in(3) ? dice.between(1, most) : dice.any_size(most);
  return {rows, cols};
}

int draw_sm_budget(Dice& dice) { return dice.one_in(3) ? dice.pick({1, 1, 2, 3, 8, 131, 132, 10000}) : 0; }

ScaleRule draw_rule(Dice& dice) {
  return {.power_of_two = dice.one_in(2), .amax_epsilon = dice.pick({0.0F, 0.0F, 1e-12F, 0.5F})};
}

SumsSpec draw_sums(Dice& dice) {
  const DType dtype = dice.pick(kHighPrecision);
  return {dtype, dtype == DType::F32 && dice.one_in(2)};
}

SourceSpec draw_source(Dice& dice) {
  SourceSpec spec{.kind = dice.pick({Kind::Values, Kind::Values, Kind::Activated, Kind::ActivationGrad,
                                     Kind::Gated, Kind::GatedGrad, Kind::Normalized, Kind::Dequantized}),
                  .dtype = dice.pick(kHighPrecision),
                  .f = dice.pick(kActivations),
                  .packed = dice.one_in(2),
                  .weights = dice.pick(kHighPrecision),
                  .gamma_mode = dice.pick(kGammaModes),
                  .centered = dice.one_in(2),
                  .scaling = dice.pick(kScalings),
                  .direction = dice.pick({Direction::Rowwise, Direction::Columnwise})};
  spec.swizzled = is_mx(spec.scaling) && dice.one_in(2);
  if (spec.kind == Kind::Dequantized) spec.dtype = dice.pick(kFp8);
  return spec;
}

OutputSpec draw_fp8_output(Dice& dice) {
  OutputSpec spec{.dtype = dice.pick(kFp8),
                  .scaling = dice.pick(kScalings),
                  .directions = dice.pick({Directions::Rows, Directions::Rows, Directions::Columns,
                                           Directions::Both, Directions::Both})};
  spec.scale = dice.pick({37.3F, 1.0F, -0.71F, 0.003F, 9000.0F});
  if (dice.one_in(5)) spec.scale.reset();
  spec.amax = dice.pick({0.0F, 0.0F, 0.003F, 2.7F, 1000.0F, -1.0F});
  const bool needs_amax = spec.scaling == Scaling::Current || spec.scaling == Scaling::FromAmax;
  if (!needs_amax && dice.one_in(3)) spec.amax.reset();
  if (is_mx(spec.scaling)) {
    spec.swizzled = dice.one_in(2);
  } else if (spec.scaling != Scaling::PerTensor) {
    spec.rule = draw_rule(dice);
    if (has_blocks(spec.scaling) && dice.one_in(4)) spec.scale_padding = dice.between(1, 7);
  }
  return spec;
}

OutputSpec draw_output(Dice& dice) {
  if (dice.one_in(30)) return {.dtype = DType::F32, .directions = Directions::Neither};
  if (dice.one_in(4)) {
    OutputSpec spec{
        .dtype = dice.pick(kHighPrecision),
        .directions = dice.pick({Directions::Rows, Directions::Rows, Directions::Columns, Directions::Both})};
    if (dice.one_in(2)) spec.amax.reset();
    return spec;
  }
  OutputSpec spec = draw_fp8_output(dice);
  spec.scale_inv = !dice.one_in(6);
  return spec;
}

ForwardSpec draw_forward(Dice& dice, bool aligned, Specials specials) {
  ForwardSpec spec{.shape = draw_norm_shape(dice, aligned),
                   .options = draw_norm_options(dice),
                   .dtype = dice.pick(kHighPrecision),
                   .weights = dice.pick(kHighPrecision),
                   .z = draw_output(dice),
                   .beta = !dice.one_in(4)};
  // The row kernel takes only rowwise outputs, and has the most forms.
  if (spec.z.directions != Directions::Neither && !has_blocks(spec.z.scaling) && dice.one_in(2)) {
    spec.z.directions = Directions::Rows;
  }
  if (dice.one_in(3)) {
    spec.residual = dice.pick({Residual::Separate, Residual::SumOverX, Residual::SumOverResidual});
  }
  spec.x = draw_rows(dice, spec.dtype, specials);
  return spec;
}

BackwardSpec draw_backward(Dice& dice, bool aligned, Specials specials) {
  BackwardSpec spec{.shape = draw_norm_shape(dice, aligned),
                    .options = draw_norm_options(dice),
                    .dtype = dice.pick(kHighPrecision),
                    .weights = dice.pick(kHighPrecision),
                    .dgamma = !dice.one_in(6),
                    .dbeta = !dice.one_in(6),
                    .accumulate = dice.one_in(4),
                    .add = dice.one_in(3)};
  spec.dz = dice.one_in(4) ? dice.pick(kHighPrecision) : spec.dtype;
  if (spec.dz == spec.dtype && dice.one_in(3))
    spec.dx = spec.add && dice.one_in(2) ? Dx::OverAdd : Dx::OverDz;
  spec.x = draw_rows(dice, spec.dtype, specials);
  return spec;
}

}  // namespace fuse8::test
