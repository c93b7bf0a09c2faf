#include <numeric>

#include "cli/problem.hpp"
#include "support/rotary_reference.hpp"

namespace fuse8::cli {

// Grouped heads of up to 128 elements, with tables as transformers has them. Backward's norms have no v.
void define_rotary(Problem& p, Operands& o) {
  const Op op = p.test.op;
  const auto size = static_cast<int>(std::gcd(p.shape.cols, p.shape.cols < 4096 ? 64 : 128));
  const int count = static_cast<int>(p.shape.cols / size), keys = count / 6,
            values = op == Op::QkNormBackward ? 0 : keys;
  const Heads heads{size, count - keys - values, keys, values};
  const step::Rotate step{.heads = heads,
                          .width = size / 2 * 2,
                          .angle_per_element = true,
                          .norm = p.test.qk_norm ? NormSpan::Head : NormSpan::None,
                          .epsilon = kEpsilon};
  const auto table = [&] { return size > 1 ? p.input({std::gcd(p.shape.rows, 2048), step.width}) : View{}; };
  o.x = p.input(p.shape);
  if (op == Op::QkNormBackward) o.grad = p.input(p.shape);
  const View cos = table(), sin = table(), grad = op == Op::RotaryGrad ? o.x : o.grad;
  if (p.test.qk_norm) o.gamma = p.input({1, size});
  o.out = p.output(p.shape);
  const View dgammas = op == Op::QkNormBackward ? p.result({1, int64_t{2} * size}) : View{};
  p.call = [=](Backend) {
    const auto parts_of = [&](const View& x) {
      return std::array{x.columns(0, heads.q_cols()), x.columns(heads.q_cols(), heads.k_cols()),
                        x.columns(heads.q_cols() + heads.k_cols(), heads.v_cols())};
    };
    const Rotation rotation{step.width, step.pairing, cos, sin};
    const QkNorm norm{step.norm, step.epsilon, step.gamma_mode, o.gamma, o.gamma};
    const auto [q, k, v] = parts_of(o.out.rowwise);
    const auto [dq, dk, dv] = parts_of(grad);
    if (op == Op::Rotary) return bind(0, rotary_forward, RotaryForward{heads, rotation, norm, o.x, q, k, v});
    if (op == Op::RotaryGrad)
      return bind(0, quantize, Source(RotaryGrad{heads, rotation, dq, dk, dv}), o.out);
    const QkNormBackward args{
        heads, rotation, norm, o.x, dq, dk, q, k, dgammas.columns(0, size), dgammas.columns(size, size)};
    return bind(qk_norm_workspace_size(args), qk_norm_backward, args);
  };
  p.expected = [=](const Line& at, const Operands&) {
    const reference::Rotary rotary{step, at(cos), at(sin), {at(o.gamma), at(o.gamma)}}, parting{{heads}};
    const Dense x = at(o.x);
    return (op == Op::Rotary ? parting.backward(x, rotary.forward(x))
                             : rotary.backward(x, parting.forward(at(grad))))
        .x;
  };
}

}  // namespace fuse8::cli
