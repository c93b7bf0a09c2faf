#include "cli/problem.hpp"
#include "support/experts_reference.hpp"

namespace fuse8::cli {
namespace {

Dense unchanged(const Line& at, const Operands& o) { return at(o.x); }

Source source_of(const Case& c, const Operands& o) {
  const View a = o.x.columns(0, o.x.cols / 2), b = o.x.columns(a.cols, a.cols);
  if (c.op == Op::Activated) return Activated{c.f, o.x};
  if (c.op == Op::ActivationGrad) return ActivationGrad{c.f, o.grad, o.x};
  if (c.op == Op::Gated) return Gated{c.f, a, b};
  return c.op == Op::GatedGrad ? Source(GatedGrad{c.f, o.grad, a, b}) : Values{o.x};
}

}  // namespace

void define_transpose(Problem& p, Operands& o) {
  o.x = p.input(p.shape, p.out_dtype);
  o.out.columnwise = p.result({p.shape.cols, p.shape.rows}, p.out_dtype);
  if (p.test.dbias) o.dbias = p.result({1, p.shape.cols});
  p.call = [=, scale = p.scale](Backend) {
    const View& out = o.out.columnwise;
    const ColumnSums sums{.out = o.dbias};
    if (!o.dbias.present()) return bind(0, transpose, o.x, out);
    return bind(transpose_dbias_workspace_size(o.x, out, sums), transpose_dbias, o.x, scale, out, sums);
  };
  p.expected = unchanged;
  p.term_size = 0;
}

// Of values, an activation or its gradient.
void define_cast(Problem& p, Operands& o) {
  const Case& c = p.test;
  const Shape whole{p.shape.rows, p.shape.cols * (c.is_gated() ? 2 : 1)};
  o.x = p.input(whole);
  if (c.op == Op::ActivationGrad || c.op == Op::GatedGrad) o.grad = p.input(p.shape);
  o.out = p.output(o.grad.present() ? whole : p.shape);
  if (c.dbias) o.dbias = p.result({1, p.shape.cols});
  p.call = [=](Backend) {
    const Source source = source_of(c, o);
    const ColumnSums sums{.out = o.dbias};
    if (!c.dbias) return bind(0, quantize, source, o.out);
    return bind(quantize_dbias_workspace_size(source, o.out, sums), quantize_dbias, source, o.out, sums);
  };
  p.expected = [=](const Line& at, const Operands&) {
    const Gate gate = c.is_gated() ? Gate::Halves : Gate::None;
    if (o.grad.present()) return reference::gated_grad(c.f, gate, at(o.x), at(o.grad));
    return c.op == Op::Cast ? at(o.x) : reference::gated(c.f, gate, at(o.x));
  };
  if (c.op == Op::Cast) p.term_size = 0;
}

// Uneven shares of the rows, as experts get. Too few rows make fewer tensors.
void define_cast_many(Problem& p) {
  constexpr int64_t kTensors = 32;
  const auto weight = [](int64_t k) { return 1 + 7 * k % 13; };
  int64_t total = 0;
  for (int64_t k = 0; k < kTensors; ++k) total += weight(k);
  std::vector<ConstView> inputs;
  for (int64_t k = 0, left = p.shape.rows; left > 0; left -= inputs[k++].rows) {
    const int64_t share = std::max<int64_t>(p.shape.rows * weight(k) / total / 16 * 16, 16);
    p.tensors.push_back({.x = p.input({k == kTensors - 1 ? left : std::min(share, left), p.shape.cols})});
    inputs.emplace_back(p.tensors.back().x);
  }
  std::vector<Output> outputs;
  for (Operands& o : p.tensors) outputs.push_back(o.out = p.output({o.x.rows, o.x.cols}));
  p.call = [=](Backend) { return bind(0, quantize_many, inputs, outputs); };
  p.expected = unchanged;
  p.term_size = 0;
}

}  // namespace fuse8::cli
