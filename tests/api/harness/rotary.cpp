#include "harness/rotary.hpp"

#include <fmt/format.h>

#include "harness/dense.hpp"

namespace fuse8::test {

step::Rotate draw_rotate(Dice& dice) {
  const auto count = [&](int least, int most) { return static_cast<int>(dice.between(least, most)); };
  const int size = dice.one_in(3) ? count(1, 50) : dice.pick({16, 24, 64, 80, 128, 256});
  return {.heads = {size, count(1, 9), count(dice.one_in(9) ? 0 : 1, 3), count(0, 3),
                    dice.one_in(3) ? count(2, 3) : 1},
          .width = dice.pick({size / 2 * 2, size / 2 * 2, size / 32 * 16, 2 * count(0, size / 2)}),
          .pairing = dice.pick({Pairing::Halves, Pairing::Interleaved}),
          .angle_per_element = dice.one_in(2),
          .norm = dice.pick({NormSpan::None, NormSpan::Head, NormSpan::AllHeads}),
          .epsilon = 0.1F,
          .gamma_mode = dice.pick({GammaMode::Plain, GammaMode::ZeroCentered})};
}

std::string describe(const RotarySpec& spec) {
  const step::Rotate& step = spec.step;
  const Heads& heads = step.heads;
  return fmt::format(
      "{} rows of {} x ({} + {} + {}) x {} {}, {} turned, pairing {}, {} {} positions, full {}, norm {} {}",
      spec.rows, heads.groups, heads.queries, heads.keys, heads.values, heads.size, name(spec.dtype),
      step.width, static_cast<int>(step.pairing), spec.positions, name(spec.tables), step.angle_per_element,
      static_cast<int>(step.norm), name(spec.gammas));
}

TestRotary::TestRotary(Arena& arena, const RotarySpec& spec)
    : arena_(arena),
      spec_(spec),
      x_(arena.input("x", spec.dtype, {spec.rows, spec.step.heads.cols()}).randomize(1)),
      rotation_{spec.step.width, spec.step.pairing},
      norm_{spec.step.norm, spec.step.epsilon, spec.step.gamma_mode},
      reference_{spec.step} {
  const auto make = [&](const char* label, DType dtype, Shape shape, ConstView& view,
                        reference::Dense& values) {
    const Matrix& matrix = arena.input(label, dtype, shape).randomize(arena.buffer_count(), {.spread = 2});
    view = matrix.view();
    values = to_dense(matrix);
  };
  const step::Rotate& step = spec.step;
  if (step.width > 0) {
    const Shape table{spec.positions, step.angle_per_element ? step.width : step.width / 2};
    make("cos", spec.tables, table, rotation_.cos, reference_.cos);
    make("sin", spec.tables, table, rotation_.sin, reference_.sin);
  }
  if (step.norm == NormSpan::None) return;
  const bool by_head = step.norm == NormSpan::Head;
  make("q_gamma", spec.gammas, {1, by_head ? step.heads.size : step.heads.q_cols()}, norm_.q_gamma,
       reference_.gammas[0]);
  make("k_gamma", spec.gammas, {1, by_head ? step.heads.size : step.heads.k_cols()}, norm_.k_gamma,
       reference_.gammas[1]);
}

std::array<const Matrix*, 3> TestRotary::parts(bool are_inputs) const {
  const auto make = [&](const char* label, Index cols) {
    const Shape shape{spec_.rows, cols};
    return are_inputs ? &arena_.input(label, spec_.dtype, shape).randomize(arena_.buffer_count())
                      : &arena_.output(label, spec_.dtype, shape);
  };
  const Heads& heads = spec_.step.heads;
  return {make("q", heads.q_cols()), make("k", heads.k_cols()), make("v", heads.v_cols())};
}

TestRotary::Call TestRotary::forward() const {
  const auto out = parts(false);
  const RotaryForward args{spec_.step.heads, rotation_,      norm_,         x_.view(),
                           out[0]->view(),   out[1]->view(), out[2]->view()};
  return {[args](Context context) { rotary_forward(args, context); },
          [this, out] {
            const reference::Qkv wanted = reference_.forward(to_dense(x_));
            for (std::size_t k = 0; k < 3; ++k)
              EXPECT_LT(distance(*out[k], wanted[k]), rounding_distance(spec_.dtype));
          }};
}

TestRotary::Call TestRotary::in_place() const {
  const Heads& heads = spec_.step.heads;
  Codes codes = x_.codes();
  codes.push_back(0);
  const Matrix& packed = arena_.output("packed", spec_.dtype, x_.shape()).set_codes(codes);
  const View& x = packed.view();
  const RotaryForward args{
      heads, rotation_, norm_, x, x.columns(0, heads.q_cols()), x.columns(heads.q_cols(), heads.k_cols())};
  return {[args](Context context) { rotary_forward(args, context); },
          [this, &packed] {
            const reference::Qkv parts = reference_.forward(to_dense(x_));
            const auto value = [&](Index i, Index j) {
              std::size_t part = 0;
              for (; j >= parts[part].cols; ++part) j -= parts[part].cols;
              return parts[part].at(i, j);
            };
            EXPECT_LT(distance(packed, reference::tabulate(spec_.rows, x_.shape().cols, value)),
                      rounding_distance(spec_.dtype));
          }};
}

TestRotary::Call TestRotary::norm_backward() const {
  const auto grads = parts(true), out = parts(false);
  const std::array dgammas{&arena_.output("dq_gamma", DType::F32, {1, norm_.q_gamma.cols}),
                           &arena_.output("dk_gamma", DType::F32, {1, norm_.k_gamma.cols})};
  const QkNormBackward args{spec_.step.heads,   rotation_,         norm_,          x_.view(),
                            grads[0]->view(),   grads[1]->view(),  out[0]->view(), out[1]->view(),
                            dgammas[0]->view(), dgammas[1]->view()};
  const Workspace workspace = arena_.workspace(qk_norm_workspace_size(args));
  return {[=](Context context) {
            context.workspace = workspace;
            qk_norm_backward(args, context);
          },
          [=, this] {
            const auto wanted = reference_.backward(
                to_dense(x_), {to_dense(*grads[0]), to_dense(*grads[1]), to_dense(*grads[2])});
            const reference::Qkv parted = reference::Rotary{{spec_.step.heads}}.forward(wanted.x);
            for (std::size_t k = 0; k < 2; ++k) {
              EXPECT_LT(distance(*out[k], parted[k]), rounding_distance(spec_.dtype));
              EXPECT_LT(distance(*dgammas[k], wanted.gammas[k]), 1e-4);
            }
          }};
}

TestSource TestRotary::gradient() const {
  const auto grads = parts(true);
  reference::Rotary turning = reference_;
  turning.step.norm = NormSpan::None;
  const reference::Qkv given{to_dense(*grads[0]), to_dense(*grads[1]), to_dense(*grads[2])};
  TestSource made{
      RotaryGrad{spec_.step.heads, rotation_, grads[0]->view(), grads[1]->view(), grads[2]->view()},
      {x_.shape(), Origin::Other, spec_.dtype}};
  // Two products of at most 16, which may cancel.
  for (const double value : turning.backward(to_dense(x_), given).x.values) {
    made.expected.values.push_back({value, 32 * kRounding});
  }
  return made;
}

}  // namespace fuse8::test
