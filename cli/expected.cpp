#include "cli/expected.hpp"

#include <algorithm>
#include <cmath>

#include "support/loss_reference.hpp"
#include "support/reference.hpp"
#include "support/rotary_reference.hpp"

namespace fuse8::cli {
namespace {

using std::int64_t;

template <class Formula>
Grid<Expected> tabulate(const Patch& patch, const Formula& formula) {
  Grid<Expected> grid(patch);
  patch.for_each([&](int64_t i, int64_t j) { grid(i, j) = formula(i, j); });
  return grid;
}

// The sizes do not shrink in the tails, where the tanh form of GELU has only absolute accuracy.
Expected activated(Activation f, double x, double factor) {
  return {reference::activation(f, x) * factor, std::max(std::fabs(x), 1.0) * std::fabs(factor)};
}

Expected sloped(Activation f, double x, double factor) {
  return {reference::activation_slope(f, x) * factor, 2 * std::fabs(factor)};
}

const View& norm_input(const Operands& o) { return o.sum.present() ? o.sum : o.x; }

// (x - mu) * rsigma
Grid<Expected> standardized(Machine& machine, const Operands& o, const Patch& patch) {
  const Grid<double> x = fetch(machine, norm_input(o), patch);
  const Grid<double> mu = fetch(machine, o.mu, patch.per_row());
  const Grid<double> rsigma = fetch(machine, o.rsigma, patch.per_row());
  return tabulate(patch, [&](int64_t i, int64_t j) {
    return Expected{(x(i, j) - mu(0, i)) * rsigma(0, i),
                    (std::fabs(x(i, j)) + std::fabs(mu(0, i))) * rsigma(0, i)};
  });
}

Grid<Expected> norm_output(Machine& machine, const Operands& o, const Patch& patch) {
  const Grid<Expected> y = standardized(machine, o, patch);
  const Grid<double> gamma = fetch(machine, o.gamma, patch.per_column());
  const Grid<double> beta = fetch(machine, o.beta, patch.per_column());
  return tabulate(patch, [&](int64_t i, int64_t j) {
    return Expected{y(i, j).value * gamma(0, j) + beta(0, j),
                    y(i, j).size * std::fabs(gamma(0, j)) + std::fabs(beta(0, j))};
  });
}

Grid<Expected> norm_input_grad(Machine& machine, const Case& c, const Operands& o, const Patch& patch) {
  const Grid<Expected> y = standardized(machine, o, patch);
  const Grid<double> dz = fetch(machine, o.grad, patch);
  const Grid<double> add = fetch(machine, o.add, patch);
  const Grid<double> gamma = fetch(machine, o.gamma, patch.per_column());
  const Grid<double> rsigma = fetch(machine, o.rsigma, patch.per_row());

  Grid<Expected> mean_d(patch.per_row());
  Grid<Expected> mean_dy(patch.per_row());
  patch.for_each([&](int64_t i, int64_t j) {
    const double share = gamma(0, j) * dz(i, j) / static_cast<double>(patch.cols);
    if (c.norm == Norm::Layer) mean_d(0, i).value += share;
    mean_d(0, i).size += std::fabs(share);
    mean_dy(0, i).value += share * y(i, j).value;
    mean_dy(0, i).size += std::fabs(share) * y(i, j).size;
  });
  return tabulate(patch, [&](int64_t i, int64_t j) {
    const double d = gamma(0, j) * dz(i, j);
    const double value = d - y(i, j).value * mean_dy(0, i).value - mean_d(0, i).value;
    const double size = std::fabs(d) + y(i, j).size * mean_dy(0, i).size + mean_d(0, i).size;
    return Expected{rsigma(0, i) * value + add(i, j), rsigma(0, i) * size + std::fabs(add(i, j))};
  });
}

// A patch may straddle the two halves, which read the same inputs.
Grid<Expected> gated_grad(Machine& machine, const Case& c, const Operands& o, const Patch& patch) {
  Grid<Expected> grid(patch);
  const int64_t half = o.grad.cols;
  for (const int64_t shift : {int64_t{0}, half}) {
    const int64_t first = std::max<int64_t>(patch.col - shift, 0);
    const int64_t end = std::min(patch.col + patch.cols - shift, half);
    if (first >= end) continue;
    const Patch part{patch.row, patch.rows, first, end - first};
    const Grid<double> grad = fetch(machine, o.grad, part);
    const Grid<double> a = fetch(machine, o.a(), part);
    const Grid<double> b = fetch(machine, o.b(), part);
    part.for_each([&](int64_t i, int64_t j) {
      grid(i, j + shift) = shift == 0
                               ? sloped(c.f, a(i, j), grad(i, j) * reference::gate(c.f, b(i, j)))
                               : activated(c.f, a(i, j), grad(i, j) * reference::gate_slope(c.f, b(i, j)));
    });
  }
  return grid;
}

// The result of a case that needs whole rows.
reference::Dense row_result(Machine& machine, const Case& c, const Operands& o, int64_t row) {
  const auto row_of = [&](const View& view) {
    if (!view.present()) return reference::Dense{};
    return reference::Dense{1, view.cols, fetch(machine, view, {row % view.rows, 1, 0, view.cols}).cells};
  };
  const reference::Dense x = row_of(o.x), gamma = row_of(o.gamma);
  if (c.is_loss()) {
    const reference::Dense label{1, 1, {static_cast<double>(label_of(row, x.cols))}};
    const bool is_forward = c.op == Op::LossForward;
    const auto found =
        reference::cross_entropy(x, label, {Reduction::None}, is_forward ? label : row_of(o.dloss));
    return is_forward ? found.loss : found.dlogits;
  }
  if (c.op == Op::NormThenAdd) {
    const double rsigma = expected_statistics(machine, c, o, row).rsigma.value;
    const reference::Dense add = row_of(o.add);
    return reference::tabulate(
        1, x.cols, [&](int64_t, int64_t j) { return x.at(0, j) * rsigma * gamma.at(0, j) + add.at(0, j); });
  }
  const reference::Rotary rotary{rotate_of(c, x.cols), row_of(o.cos), row_of(o.sin), {gamma, gamma}};
  const reference::Rotary parting{{rotary.step.heads}};
  if (c.op == Op::Rotary) return parting.backward(x, rotary.forward(x)).x;
  return rotary.backward(x, parting.forward(c.op == Op::RotaryGrad ? x : row_of(o.grad))).x;
}

}  // namespace

Grid<Expected> expected_values(Machine& machine, const Case& c, const Operands& o, const Patch& patch) {
  if (c.needs_whole_rows()) {
    const reference::Dense row = row_result(machine, c, o, patch.row);
    // A softmax has no cancellation, where the others' terms are of order 1.
    return tabulate(patch, [&](int64_t, int64_t j) {
      return Expected{row.at(0, j), std::fabs(row.at(0, j)) + (c.is_loss() ? 0 : 8)};
    });
  }
  switch (c.op) {
    case Op::NormForward:
      return norm_output(machine, o, patch);
    case Op::NormBackward:
      return norm_input_grad(machine, c, o, patch);
    case Op::Activated: {
      const Grid<double> x = fetch(machine, o.x, patch);
      return tabulate(patch, [&](int64_t i, int64_t j) { return activated(c.f, x(i, j), 1); });
    }
    case Op::ActivationGrad: {
      const Grid<double> x = fetch(machine, o.x, patch);
      const Grid<double> grad = fetch(machine, o.grad, patch);
      return tabulate(patch, [&](int64_t i, int64_t j) { return sloped(c.f, x(i, j), grad(i, j)); });
    }
    case Op::Gated: {
      const Grid<double> a = fetch(machine, o.a(), patch);
      const Grid<double> b = fetch(machine, o.b(), patch);
      return tabulate(patch, [&](int64_t i, int64_t j) {
        return activated(c.f, a(i, j), reference::gate(c.f, b(i, j)));
      });
    }
    case Op::GatedGrad:
      return gated_grad(machine, c, o, patch);
    default:
      return exact_values(machine, o.x, patch);
  }
}

Grid<Expected> expected_dgamma_terms(Machine& machine, const Operands& o, const Patch& patch) {
  const Grid<Expected> y = standardized(machine, o, patch);
  const Grid<double> dz = fetch(machine, o.grad, patch);
  return tabulate(patch, [&](int64_t i, int64_t j) {
    return Expected{y(i, j).value * dz(i, j), y(i, j).size * std::fabs(dz(i, j))};
  });
}

Grid<Expected> exact_values(Machine& machine, const ConstView& view, const Patch& patch) {
  const Grid<double> x = fetch(machine, view, patch);
  return tabulate(patch, [&](int64_t i, int64_t j) { return Expected{x(i, j), 0}; });
}

Grid<Expected> expected_residual_sum(Machine& machine, const Operands& o, const Patch& patch) {
  const Grid<double> x = fetch(machine, o.x, patch);
  const Grid<double> residual = fetch(machine, o.add, patch);
  return tabulate(patch, [&](int64_t i, int64_t j) { return Expected{x(i, j) + residual(i, j), 0}; });
}

RowStatistics expected_statistics(Machine& machine, const Case& c, const Operands& o, int64_t row) {
  const Grid<double> x = fetch(machine, norm_input(o), {row, 1, 0, o.x.cols});
  const auto count = static_cast<double>(o.x.cols);
  Expected mu;
  for (const double value : x.cells) {
    if (c.norm == Norm::Layer) mu.value += value / count;
    mu.size += std::fabs(value) / count;
  }
  double variance = 0;
  for (const double value : x.cells) variance += (value - mu.value) * (value - mu.value) / count;
  const double rsigma = 1 / std::sqrt(variance + static_cast<double>(kEpsilon));
  return {mu, {rsigma, rsigma}};
}

}  // namespace fuse8::cli
