// Padded matrices end with the last group, and have the room for any routing behind them.
#include <algorithm>
#include <cmath>
#include <map>
#include <random>

#include "cli/problem.hpp"
#include "support/experts_reference.hpp"
#include "support/gemm_reference.hpp"

namespace fuse8::cli {
namespace {

// Uneven, and the same on every run. The weights are exact in any dtype.
struct Choices {
  explicit Choices(const Routing& routing)
      : indices(reference::tabulate(
            routing.tokens, routing.top_k,
            [&, random = std::minstd_rand()](int64_t, int64_t) mutable {
              return std::floor(routing.experts *
                                std::pow(static_cast<double>(random()) / std::minstd_rand::modulus, 1.2));
            })),
        weights(reference::tabulate(
            routing.tokens, routing.top_k,
            [](int64_t i, int64_t j) { return static_cast<double>(1 + (i + j) % 3) / 4; })),
        routes(indices, weights, routing.experts) {}

  Dense indices;
  Dense weights;
  reference::Routes routes;
};

Dense expected_row(const Case& c, const reference::Routes& routes, const Line& at, const Operands& o) {
  const auto x_at = [&](int64_t row) { return Line{at.machine, row}(o.x); };
  const std::vector<int64_t>& choices = routes.choices;
  Dense sum{1, o.out.rowwise.cols};
  for (int64_t row = 0; c.op == Op::Combine && row < routes.rows(); ++row) {
    if (choices[row] >= 0 && choices[row] / routes.top_k == at.index) sum = reference::plus(sum, x_at(row));
  }
  if (c.op == Op::Combine || choices[at.index] < 0) return sum;
  if (c.op == Op::Gather) return x_at(choices[at.index] / routes.top_k);
  if (c.op == Op::CastGroups)
    return x_at(at.index - std::count(choices.begin(), choices.begin() + at.index, -1));
  return reference::times(routes.weights[at.index],
                          o.grad.present() ? reference::gated_grad(c.f, Gate::Halves, at(o.x), at(o.grad))
                                           : reference::gated(c.f, Gate::Halves, at(o.x)));
}

}  // namespace

// 8 of 128 experts from 32768 choices on, and otherwise 2 of 8.
void define_routed(Problem& p, Operands& o) {
  const Case& c = p.test;
  const int top_k = p.shape.rows >= 32768 ? 8 : 2;
  Routing routing{(p.shape.rows + top_k - 1) / top_k, top_k, top_k == 8 ? 128 : 8, p.device};
  routing.data = p.plain(DType::Byte, {1, static_cast<int64_t>(routing.bytes())}).data;
  static std::map<std::pair<int64_t, int>, Choices> known;
  const Choices* const choices = &known.try_emplace({routing.tokens, top_k}, routing).first->second;
  const Shape table{routing.tokens, top_k};
  const View indices = p.plain(DType::I64, table), weights = p.plain(DType::F32, table);
  const int64_t cols = p.shape.cols, x_cols = cols * (c.is_gated() ? 2 : 1), in_use = choices->routes.rows();
  const int64_t x_rows = c.op == Op::Gather       ? routing.tokens
                         : c.op == Op::CastGroups ? routing.tokens * top_k
                                                  : routing.rows();
  const bool is_grad = c.op == Op::RoutedGatedGrad;
  const View x = o.x = p.input({x_rows, x_cols}), grad = o.grad = is_grad ? p.input({x_rows, cols}) : View{};
  const View dweights = is_grad ? p.result(table) : View{};
  const Output out = o.out =
      p.output({c.op == Op::Combine ? routing.tokens : routing.rows(), is_grad ? x_cols : cols});
  for (int64_t* rows : {&o.x.rows, &o.grad.rows, &o.out.rowwise.rows, &o.out.columnwise.cols}) {
    if (*rows == routing.rows()) *rows = in_use;
  }
  p.prepare = [=] {
    upload<int64_t>(choices->indices, indices);
    upload<float>(choices->weights, weights);
    return bind(0, route, indices, weights, routing);
  };
  p.call = [=](Backend) {
    if (c.op == Op::Combine) return bind(0, combine, Combine{x, out.rowwise}, routing);
    if (c.op == Op::CastGroups) return bind(0, quantize_groups, Source(Values{x}), routing.groups(), out);
    const RoutedActivation activation{c.f, Gate::Halves, x};
    const RoutedSource source = is_grad        ? RoutedActivationGrad{activation, grad, dweights}
                                : c.is_gated() ? RoutedSource(activation)
                                               : Gathered{x};
    return bind(quantize_routed_workspace_size(source, routing, out), quantize_routed, source, routing, out,
                View{});
  };
  p.expected = [=](const Line& at, const Operands&) { return expected_row(c, choices->routes, at, o); };
}

}  // namespace fuse8::cli
