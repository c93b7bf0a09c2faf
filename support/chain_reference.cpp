#include "support/chain_reference.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "support/experts_reference.hpp"
#include "support/gemm_reference.hpp"
#include "support/loss_reference.hpp"
#include "support/reference.hpp"
#include "support/rotary_reference.hpp"

namespace fuse8::reference {
namespace {

// Each step leaves a function that turns its output's gradient into its input's.
class Tape {
 public:
  Tape(const ChainOptions& options, const std::vector<Dense>& inputs, const std::vector<Dense>& output_grads)
      : options_(options), inputs_(inputs), output_grads_(output_grads), x_(inputs[0]) {
    results_.outputs.resize(1);
    for (const Dense& input : inputs) results_.input_grads.push_back({input.rows, input.cols});
  }

  void operator()(const step::Add& step) {
    const std::size_t addend = step.skip ? 0 : next_++;
    x_ = plus(x_, inputs_[addend]);
    backward_.emplace_back([=, this](const Dense& dy) {
      grad(addend) = plus(grad(addend), dy);
      return dy;
    });
  }

  void operator()(const step::Activation& step) {
    const Dense x = stored(x_);
    const Index width = step.gated ? x.cols / 2 : x.cols;
    const auto factor = [=](Index i, Index j) { return step.gated ? gate(step.f, x.at(i, width + j)) : 1.0; };
    x_ = tabulate(x.rows, width,
                  [&](Index i, Index j) { return activation(step.f, x.at(i, j)) * factor(i, j); });
    backward_.emplace_back([=, this](const Dense& exact) {
      const Dense dy = rounded(options_.dtype, exact);
      return tabulate(x.rows, x.cols, [&](Index i, Index j) {
        return j < width ? dy.at(i, j) * activation_slope(step.f, x.at(i, j)) * factor(i, j)
                         : dy.at(i, j - width) * activation(step.f, x.at(i, j - width)) *
                               gate_slope(step.f, x.at(i, j));
      });
    });
  }

  void operator()(const step::Norm& step) {
    Dense x = stored(x_);
    const std::size_t residual = step.residual ? next_++ : 0, sum_place = results_.outputs.size();
    if (step.residual) x = results_.outputs.emplace_back(rounded(options_.dtype, plus(x, inputs_[residual])));
    const std::size_t gamma = next_++, beta = step.bias ? next_++ : 0;
    const auto mean = [n = x.cols](const std::function<double(Index)>& term) { return sum(n, term) / n; };
    const double centered = step.kind == Norm::Layer ? 1 : 0;
    const Dense mu = tabulate(
        x.rows, 1, [&](Index i, Index) { return centered * mean([&](Index j) { return x.at(i, j); }); });
    const Dense rsigma = tabulate(x.rows, 1, [&](Index i, Index) {
      return 1 /
             std::sqrt(mean([&](Index j) { return std::pow(x.at(i, j) - mu.at(i, 0), 2); }) + step.epsilon);
    });
    const Dense y = tabulate(x.rows, x.cols,
                             [&](Index i, Index j) { return (x.at(i, j) - mu.at(i, 0)) * rsigma.at(i, 0); });
    const auto g = [=, this](Index j) {
      return inputs_[gamma].at(0, j) + (step.gamma_mode == GammaMode::Plain ? 0 : 1);
    };
    x_ = tabulate(x.rows, x.cols, [&](Index i, Index j) {
      return y.at(i, j) * g(j) + (step.bias ? inputs_[beta].at(0, j) : 0);
    });
    backward_.emplace_back([=, this](const Dense& dz) {
      grad(gamma) =
          column_sums(tabulate(y.rows, y.cols, [&](Index i, Index j) { return dz.at(i, j) * y.at(i, j); }));
      if (step.bias) grad(beta) = column_sums(dz);
      const Dense means = tabulate(y.rows, 2, [&](Index i, Index times_y) {
        return mean([&](Index j) { return dz.at(i, j) * g(j) * (times_y != 0 ? y.at(i, j) : centered); });
      });
      Dense dx = tabulate(y.rows, y.cols, [&](Index i, Index j) {
        return rsigma.at(i, 0) * (dz.at(i, j) * g(j) - y.at(i, j) * means.at(i, 1) - means.at(i, 0));
      });
      if (step.residual) dx = grad(residual) = plus(dx, output_grads_[sum_place]);
      return dx;
    });
  }

  void operator()(const step::Linear& step) {
    const Recipe& recipe = options_.recipe;
    const std::size_t first = next_, count = step.outputs.size();
    next_ += step.bias ? 2 * count : count;
    Dense weight = stacked(first, count, step.transposed ? step.outputs[0] : x_.cols);
    auto place = weight.values.begin();
    for (std::size_t k = 0; step.stored && k < count; ++k)
      place = std::ranges::copy(stack_at(first + k, 1, true).values, place).out;
    if (step.transposed) weight = transposed(weight);
    // Adapters need the input and the gradient in memory, and those are what is cast.
    const bool has_a = std::ranges::any_of(
        step.adapters, [](const step::Adapter& one) { return one.rank > 0 && !one.projected; });
    const Dense x = has_a ? rounded(options_.dtype, x_) : x_;
    x_ = gemm(x, recipe.input, weight, recipe.weight);
    const std::function<Dense(const Dense&)> through_adapters = adapt(step, x);
    if (step.bias) {
      const Dense bias = stacked(first + count, count, 1);
      x_ = tabulate(x_.rows, x_.cols, [&](Index i, Index j) { return x_.at(i, j) + bias.at(j, 0); });
    }
    x_ = rounded(options_.dtype, times(step.scale, x_));
    backward_.emplace_back([=, this](const Dense& exact) {
      const Dense dy = step.adapters.empty() ? exact : rounded(options_.dtype, exact);
      const Dense dweight =
          times(step.scale, gemm(transposed(dy), recipe.gradient, transposed(x), recipe.input));
      unstack(step.transposed ? transposed(dweight) : dweight, first, count);
      if (step.bias) unstack(times(step.scale, column_sums(dy)), first + count, count);
      const Dense dx = gemm(dy, recipe.gradient, transposed(weight), recipe.weight);
      return rounded(options_.dtype, times(step.scale, plus(dx, through_adapters(dy))));
    });
  }

  void operator()(const step::Rotate& step) {
    Rotary rotary{step};
    if (step.width > 0) {
      rotary.cos = inputs_[next_++];
      rotary.sin = inputs_[next_++];
    }
    const std::size_t gammas = next_, k = results_.outputs.size();
    if (step.norm != NormSpan::None) rotary.gammas = {inputs_[gammas], inputs_[gammas + 1]};
    const Dense x = stored(x_);
    const Qkv parts = rotary.forward(x);
    x_ = parts[0];
    results_.outputs.insert(results_.outputs.end(), parts.begin() + 1, parts.end());
    backward_.emplace_back([=, this](const Dense& dq) {
      const Rotary::Gradients found = rotary.backward(x, {dq, output_grads_[k], output_grads_[k + 1]});
      for (std::size_t j = 0; j < 2 && step.norm != NormSpan::None; ++j) grad(gammas + j) = found.gammas[j];
      return found.x;
    });
  }

  void operator()(const step::Loss& step) {
    const LossResults found = cross_entropy(stored(x_), inputs_[next_], step.options, output_grads_[0]);
    x_ = found.loss;
    backward_.emplace_back([dx = found.dlogits](const Dense& /*dloss*/) { return dx; });
  }

  void operator()(const step::LinearLoss& step) {
    const std::size_t weight = next_++, bias = step.bias ? next_++ : 0;
    const Dense x = rounded(options_.dtype, x_), product = gemm(x, inputs_[weight]);
    x_ = tabulate(x.rows, step.classes, [&](Index i, Index j) {
      return product.at(i, j) + (step.bias ? inputs_[bias].at(0, j) : 0);
    });
    backward_.emplace_back([=, this](const Dense& dy) {
      grad(weight) = gemm(transposed(dy), transposed(x));
      if (step.bias) grad(bias) = column_sums(dy);
      return gemm(dy, transposed(inputs_[weight]));
    });
    (*this)(step::Loss{step.options});
  }

  void operator()(const step::Experts& step) {
    const std::size_t indices = next_++, weights = next_++;
    const Routes routes(inputs_[indices], inputs_[weights], step.mixture.experts);
    x_ = stored(x_);
    into_experts(step.mixture, step.stored, routes);
    const Dense hidden = x_;
    x_ = gated(step.f, step.gate, hidden);
    backward_.emplace_back([=](const Dense& dy) { return gated_grad(step.f, step.gate, hidden, dy); });
    out_of_experts(step.mixture, step.stored, routes, weights);
  }

  void operator()(const step::ExpertLinear& step) {
    const std::size_t indices = next_++, weights = step.combines ? next_++ : 0;
    const Routes routes(inputs_[indices], step.combines ? inputs_[weights] : Dense{}, step.mixture.experts);
    x_ = stored(x_);
    if (step.combines) {
      x_ = routes.gather(x_, true);
      backward_.emplace_back([=](const Dense& dy) { return routes.combine(dy, true); });
      out_of_experts(step.mixture, step.stored, routes, weights);
    } else {
      into_experts(step.mixture, step.stored, routes);
      x_ = routes.combine(x_, true);
      backward_.emplace_back(
          [=, this](const Dense& dy) { return routes.gather(rounded(options_.dtype, dy), true); });
    }
  }

  ChainResults finish() {
    results_.outputs[0] = x_;
    Dense dy = output_grads_[0];
    for (auto step = backward_.rbegin(); step != backward_.rend(); ++step) dy = (*step)(dy);
    grad(0) = plus(grad(0), dy);
    return results_;
  }

 private:
  Dense& grad(std::size_t place) { return results_.input_grads[place]; }
  [[nodiscard]] Dense stored(const Dense& x) const {
    return backward_.empty() ? x : rounded(options_.dtype, x);
  }

  // Adds the adapters' terms. Returns what writes their gradients, and gives their part of the input's.
  std::function<Dense(const Dense&)> adapt(const step::Linear& step, const Dense& x) {
    std::function<Dense(const Dense&)> earlier = [=](const Dense& /*dy*/) { return Dense{x.rows, x.cols}; };
    Index first = 0;
    for (std::size_t k = 0; k < step.adapters.size(); first += step.outputs[k++]) {
      if (step.adapters[k].rank == 0) continue;
      const std::size_t a = next_++, b = next_++;
      const double scale = step.adapters[k].scale;
      const bool projected = step.adapters[k].projected;
      const Dense hidden = projected ? inputs_[a] : gemm(x, inputs_[a]);
      const Dense term = times(scale, gemm(hidden, inputs_[b]));
      for (Index i = 0; i < term.rows; ++i) {
        for (Index j = 0; j < term.cols; ++j) x_.at(i, first + j) += term.at(i, j);
      }
      earlier = [=, this](const Dense& dy) {
        const Dense own =
            tabulate(x.rows, term.cols, [&](Index i, Index j) { return scale * dy.at(i, first + j); });
        const Dense dhidden = gemm(own, transposed(inputs_[b]));
        grad(a) = times(step.scale, projected ? dhidden : gemm(transposed(dhidden), transposed(x)));
        grad(b) = times(step.scale, gemm(transposed(own), transposed(hidden)));
        return projected ? earlier(dy) : plus(earlier(dy), gemm(dhidden, transposed(inputs_[a])));
      };
    }
    return earlier;
  }

  // The values of a layer's weights. If they are stored, the next input has their scales.
  Dense stack_at(std::size_t weight, int experts, bool is_stored) {
    const Dense& codes = inputs_[weight];
    if (!is_stored) return codes;
    const Dense& scales = inputs_[next_++];
    const Index rows = codes.rows / experts, row_blocks = scales.rows / experts;
    return tabulate(codes.rows, codes.cols, [&](Index i, Index j) {
      return codes.at(i, j) * scales.at(i / rows * row_blocks + i % rows / 128, j / 128);
    });
  }

  // From tokens to a padded matrix.
  void into_experts(const step::Mixture& mixture, bool is_stored, const Routes& routes) {
    const std::size_t weight = next_++, bias = mixture.bias ? next_++ : 0;
    const ExpertLayer layer{routes, options_.recipe, stack_at(weight, mixture.experts, is_stored),
                            mixture.transposed};
    const Dense x = routes.gather(x_);
    x_ = layer.forward(x);
    x_ = rounded(DType::BF16,
                 mixture.bias ? plus(x_, routes.spread(rounded(DType::BF16, inputs_[bias]))) : x_);
    backward_.emplace_back([=, this](const Dense& dy) {
      grad(weight) = layer.weight_grad(x, dy);
      if (mixture.bias) grad(bias) = routes.group_sums(dy);
      return routes.combine(layer.input_grad(dy));
    });
  }

  // And back, with the router's weights.
  void out_of_experts(const step::Mixture& mixture, bool is_stored, const Routes& routes,
                      std::size_t weights) {
    const std::size_t weight = next_++, bias = mixture.bias ? next_++ : 0;
    const ExpertLayer layer{routes, options_.recipe, stack_at(weight, mixture.experts, is_stored),
                            mixture.transposed};
    const Dense x = x_, y = rounded(DType::BF16, layer.forward(routes.weighted(x)));
    const Dense biases = mixture.bias ? routes.spread(inputs_[bias]) : Dense{y.rows, y.cols};
    x_ = routes.combine(plus(y, routes.weighted(biases)));
    backward_.emplace_back([=, this](const Dense& exact) {
      const Dense dy = routes.gather(rounded(options_.dtype, exact)), unweighted = layer.input_grad(dy);
      grad(weight) = layer.weight_grad(routes.weighted(x), dy);
      if (mixture.bias) grad(bias) = routes.group_sums(routes.weighted(dy));
      grad(weights) = plus(routes.dots(unweighted, x), routes.dots(dy, biases));
      return routes.weighted(unweighted);
    });
  }

  [[nodiscard]] Dense stacked(std::size_t first, std::size_t count, Index cols) const {
    Dense whole{0, cols};
    for (std::size_t k = first; k < first + count; ++k) {
      whole.values.insert(whole.values.end(), inputs_[k].values.begin(), inputs_[k].values.end());
    }
    whole.rows = std::ssize(whole.values) / cols;
    return whole;
  }

  void unstack(const Dense& whole, std::size_t first, std::size_t count) {
    auto from = whole.values.begin();
    for (std::size_t k = first; k < first + count; ++k) {
      for (double& value : grad(k).values) value = *from++;
    }
  }

  const ChainOptions& options_;
  const std::vector<Dense>& inputs_;
  const std::vector<Dense>& output_grads_;
  Dense x_;
  std::size_t next_ = 1;
  ChainResults results_;
  std::vector<std::function<Dense(const Dense&)>> backward_;
};

}  // namespace

ChainResults run_chain(const std::vector<Step>& steps, const ChainOptions& options,
                       const std::vector<Dense>& inputs, const std::vector<Dense>& output_grads) {
  Tape tape(options, inputs, output_grads);
  for (const Step& step : steps) std::visit(tape, step);
  return tape.finish();
}

}  // namespace fuse8::reference
