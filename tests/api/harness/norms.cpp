#include "harness/norms.hpp"

#include <fmt/format.h>

#include <utility>

#include "fuse8/quantize.hpp"

namespace fuse8::test {
namespace {

// An input that the call overwrites is checked as an output.
Matrix* operand(Arena& arena, const char* label, DType dtype, Shape shape, bool overwritten) {
  return overwritten ? &arena.output(label, dtype, shape) : &arena.input(label, dtype, shape);
}

View view_of(const Matrix* matrix) { return matrix != nullptr ? matrix->view() : View{}; }

RowStatistics statistics_of(const double* row, Index cols, const NormOptions& options) {
  Approx mu;
  if (options.kind == Norm::Layer) {
    Sum sum;
    for (Index j = 0; j < cols; ++j) sum.add({row[j]});
    mu = sum.mean();
  }
  Sum squares;
  for (Index j = 0; j < cols; ++j) {
    const Approx centered = Approx{row[j]} - Approx{mu.value};
    squares.add(centered * centered);
  }
  Approx variance = squares.mean();
  // A mean that is off adds its error squared. Merging partial means, each rounded, adds the second term.
  variance.error += mu.error * mu.error + 2 * kRounding * std::fabs(mu.value) * std::sqrt(variance.value);
  const double total = variance.value + options.epsilon;
  if (std::isinf(total)) return {mu, Approx{}};
  const double rsigma = 1 / std::sqrt(total);
  return {mu, {rsigma, rsigma * (variance.error / total / 2 + 4 * kRounding)}};
}

// The native kernels follow the formulas step by step from the stored statistics. cuDNN may arrange them in
// its own way, and gets TransformerEngine's F32 tolerance.
std::vector<RowStatistics> stored_statistics(const Matrix* mu, const Matrix& rsigma, Backend backend) {
  const std::vector<double> factors = rsigma.values();
  const std::vector<double> means = mu != nullptr ? mu->values() : std::vector<double>(factors.size());
  std::vector<RowStatistics> statistics(factors.size());
  for (std::size_t i = 0; i < factors.size(); ++i) {
    statistics[i] = {{means[i]}, {factors[i]}};
    if (backend == Backend::Native) continue;
    statistics[i].mu.error = 1e-6 * (std::fabs(means[i]) + 1 / factors[i]);
    statistics[i].rsigma.error = 5e-6 * factors[i];
  }
  return statistics;
}

std::string describe_norm(const NormOptions& options, Shape shape, DType dtype, DType weights,
                          int sm_budget) {
  return fmt::format("{} {} {}, {} weights, gamma mode {}, SM budget {}",
                     options.kind == Norm::Layer ? "LayerNorm" : "RMSNorm", describe(shape), name(dtype),
                     name(weights), static_cast<int>(options.gamma_mode), sm_budget);
}

template <class Call, class Spec>
void run_and_check(Arena& arena, const Spec& spec, Backend served_by) {
  const Trace trace(describe(spec));
  const Call call(arena, spec);
  EXPECT_EQ(norm_backend(call.args, spec.options, {.sm_budget = spec.sm_budget}), served_by);
  call();
  call.check();
  arena.expect_intact();
}

void repeat_rows(const Matrix* from, Matrix* to) {
  if (from != nullptr) to->set_codes(from->codes());
}

void expect_repeated_rows(const Matrix* got, const Matrix* wanted) {
  if (wanted != nullptr) expect_codes(*got, wanted->codes());
}

void check_batch(const Forward& small, const Forward& batch) {
  repeat_rows(small.x, batch.x);
  repeat_rows(small.residual, batch.residual);
  batch();
  expect_repeated_rows(batch.mu, small.mu);
  expect_repeated_rows(batch.rsigma, small.rsigma);
  expect_repeated_rows(batch.sum, small.sum);
  expect_repeated_rows(&batch.z.data(), &small.z.data());
  batch.check_recomputation();
}

void check_batch(const Backward& small, const Backward& batch) {
  repeat_rows(small.x, batch.x);
  repeat_rows(small.dz, batch.dz);
  repeat_rows(small.add, batch.add);
  repeat_rows(small.mu, batch.mu);
  repeat_rows(small.rsigma, batch.rsigma);
  batch();
  expect_repeated_rows(batch.dx, small.dx);
}

template <class Call, class Spec>
void run_in_batches(Device device, Spec spec, const std::vector<Index>& batches) {
  const Trace trace(describe(spec));
  Arena small_arena(device);
  const Call small(small_arena, spec);
  small();
  small.check();
  for (const Index rows : batches) {
    const Trace batch_trace(fmt::format("in a batch of {}", rows));
    spec.shape.rows = rows;
    Arena arena(device);
    check_batch(small, Call(arena, spec));
    arena.expect_intact();
  }
}

}  // namespace

std::string describe(const ForwardSpec& spec) {
  return fmt::format("forward {}, residual mode {}, into {}",
                     describe_norm(spec.options, spec.shape, spec.dtype, spec.weights, spec.sm_budget),
                     static_cast<int>(spec.residual), describe(spec.z));
}

std::string describe(const BackwardSpec& spec) {
  return fmt::format("backward {}, {} dz, dgamma {}, dbeta {}, accumulate {}, add {}, dx mode {}",
                     describe_norm(spec.options, spec.shape, spec.dtype, spec.weights, spec.sm_budget),
                     name(spec.dz), spec.dgamma, spec.dbeta, spec.accumulate, spec.add,
                     static_cast<int>(spec.dx));
}

Forward::Forward(Arena& arena, const ForwardSpec& wanted)
    : spec(wanted),
      x(operand(arena, "x", spec.dtype, spec.shape, spec.residual == Residual::SumOverX)),
      gamma(&arena.input("gamma", spec.weights, {1, spec.shape.cols})),
      rsigma(&arena.output("rsigma", DType::F32, {1, spec.shape.rows})),
      z(arena, spec.z, spec.shape) {
  x->randomize(1, spec.x);
  gamma->randomize(2, {.center = 1, .spread = 2});
  if (spec.options.kind == Norm::Layer) {
    mu = &arena.output("mu", DType::F32, rsigma->shape());
    if (spec.beta) beta = &arena.input("beta", spec.weights, gamma->shape()).randomize(3);
  }
  if (spec.residual != Residual::None) {
    residual = operand(arena, "residual", spec.dtype, spec.shape, spec.residual == Residual::SumOverResidual);
    residual->randomize(4);
    sum = spec.residual == Residual::SumOverX ? x : residual;
    if (spec.residual == Residual::Separate) sum = &arena.output("sum", spec.dtype, spec.shape);
  }
  args = {.x = x->view(),
          .gamma = gamma->view(),
          .beta = view_of(beta),
          .z = z.get(),
          .mu = view_of(mu),
          .rsigma = rsigma->view(),
          .residual = view_of(residual),
          .sum = view_of(sum)};
  workspace = arena.workspace(norm_workspace_size(args, spec.options, spec.sm_budget));
}

void Forward::operator()(Context context) const {
  context.workspace = workspace;
  if (spec.sm_budget != 0) context.sm_budget = spec.sm_budget;
  norm_forward(args, spec.options, context);
}

void Forward::check() const {
  if (residual != nullptr) {
    Expected total = exactly(*x);
    const std::vector<double> addend = residual->initial();
    for (std::size_t k = 0; k < addend.size(); ++k) total.values[k].value += addend[k];
    expect_values(*sum, total);
  }
  const std::vector<double> input = residual != nullptr ? sum->values() : x->initial();
  Expected means;
  Expected factors;
  for (Index i = 0; i < spec.shape.rows; ++i) {
    const RowStatistics row = statistics_of(&input[i * spec.shape.cols], spec.shape.cols, spec.options);
    means.values.push_back(row.mu);
    factors.values.push_back(row.rsigma);
  }
  if (mu != nullptr) {
    // A row with an Inf has that mean or NaN: the sum is taken about a pivot, which may be the Inf itself.
    const std::vector<double> stored = mu->values();
    for (std::size_t i = 0; i < stored.size(); ++i) {
      if (std::isinf(means.values[i].value) && std::isnan(stored[i])) means.values[i].value = stored[i];
    }
    expect_values(*mu, means);
  }
  expect_values(*rsigma, factors);
  // Going on from the statistics that were just checked keeps their error out of the bounds on z.
  const Backend backend = norm_backend(args, spec.options, {.sm_budget = spec.sm_budget});
  z.check(normalized(input, spec.dtype, stored_statistics(mu, *rsigma, backend), *gamma,
                     spec.options.gamma_mode, beta));
}

void Forward::check_recomputation() const {
  Arena arena(args.x.device);
  const TestOutput again(arena, spec.z, spec.shape);
  const Normalized source{.x = residual != nullptr ? sum->view() : x->view(),
                          .gamma = args.gamma,
                          .beta = args.beta,
                          .mu = args.mu,
                          .rsigma = args.rsigma,
                          .gamma_mode = spec.options.gamma_mode};
  quantize(source, again.get());
  expect_same_bits(z.snapshot(), again.snapshot());
}

Backward::Backward(Arena& arena, const BackwardSpec& wanted)
    : spec(wanted),
      x(&arena.input("x", spec.dtype, spec.shape)),
      dz(operand(arena, "dz", spec.dz, spec.shape, spec.dx == Dx::OverDz)),
      gamma(&arena.input("gamma", spec.weights, {1, spec.shape.cols})),
      rsigma(&arena.input("rsigma", DType::F32, {1, spec.shape.rows})) {
  const bool layer = spec.options.kind == Norm::Layer;
  x->randomize(1, spec.x);
  gamma->randomize(2, {.center = 1, .spread = 2});
  dz->randomize(3, {.center = 0.5F, .spread = 4});
  if (layer) mu = &arena.input("mu", DType::F32, rsigma->shape());
  set_statistics();
  if (spec.add) add = &operand(arena, "add", spec.dz, spec.shape, spec.dx == Dx::OverAdd)->randomize(4);
  dx = spec.dx == Dx::OverDz ? dz : add;
  if (spec.dx == Dx::Separate) dx = &arena.output("dx", spec.dtype, spec.shape);

  const SumsSpec sums{spec.accumulate ? DType::F32 : spec.weights, spec.accumulate};
  args = {.dz = dz->view(),
          .x = x->view(),
          .mu = view_of(mu),
          .rsigma = rsigma->view(),
          .gamma = gamma->view(),
          .add = view_of(add),
          .dx = view_of(dx),
          .accumulate = spec.accumulate};
  if (spec.dgamma) args.dgamma = dgamma.emplace(arena, "dgamma", sums, spec.shape.cols).get().out;
  if (spec.dbeta && layer) args.dbeta = dbeta.emplace(arena, "dbeta", sums, spec.shape.cols).get().out;
  workspace = arena.workspace(norm_workspace_size(args, spec.options, spec.sm_budget));
}

void Backward::set_statistics() const {
  const std::vector<double> input = x->initial();
  std::vector<double> means(spec.shape.rows);
  std::vector<double> factors(spec.shape.rows);
  for (Index i = 0; i < spec.shape.rows; ++i) {
    const RowStatistics row = statistics_of(&input[i * spec.shape.cols], spec.shape.cols, spec.options);
    means[i] = row.mu.value;
    factors[i] = row.rsigma.value;
  }
  if (mu != nullptr) mu->set(means);
  rsigma->set(factors);
}

void Backward::operator()(Context context) const {
  context.workspace = workspace;
  if (spec.sm_budget != 0) context.sm_budget = spec.sm_budget;
  norm_backward(args, spec.options, context);
}

void Backward::check() const {
  const Index cols = spec.shape.cols;
  const Backend backend = norm_backend(args, spec.options, {.sm_budget = spec.sm_budget});
  const std::vector<RowStatistics> statistics = stored_statistics(mu, *rsigma, backend);
  const std::vector<Approx> g = effective_gamma(*gamma, spec.options.gamma_mode);
  const std::vector<double> inputs = x->initial();
  const std::vector<double> grads = dz->initial();
  const std::vector<double> addend = add != nullptr ? add->initial() : std::vector<double>();

  Expected wanted{spec.shape};
  wanted.values.reserve(inputs.size());
  std::vector<Sum> gamma_sums(cols);
  std::vector<Sum> beta_sums(cols);
  std::vector<Approx> y(cols);
  std::vector<Approx> d(cols);
  for (Index i = 0; i < spec.shape.rows; ++i) {
    Sum sum_d;
    Sum sum_dy;
    for (Index j = 0; j < cols; ++j) {
      const Approx grad{grads[i * cols + j]};
      y[j] = (Approx{inputs[i * cols + j]} - statistics[i].mu) * statistics[i].rsigma;
      d[j] = g[j] * grad;
      sum_d.add(d[j]);
      sum_dy.add(d[j] * y[j]);
      gamma_sums[j].add(grad * y[j]);
      beta_sums[j].add(grad);
    }
    const Approx mean_d = mu != nullptr ? sum_d.mean() : Approx{};
    const Approx mean_dy = sum_dy.mean();
    for (Index j = 0; j < cols; ++j) {
      const Approx value = statistics[i].rsigma * (d[j] - y[j] * mean_dy - mean_d);
      wanted.values.push_back(add != nullptr ? value + Approx{addend[i * cols + j]} : value);
    }
  }
  expect_values(*dx, wanted);
  if (dgamma.has_value()) dgamma->check(std::move(gamma_sums));
  if (dbeta.has_value()) dbeta->check(std::move(beta_sums));
}

void check_norm(Device device, const ForwardSpec& spec, Backend served_by) {
  Arena arena(device);
  run_and_check<Forward>(arena, spec, served_by);
}

void check_norm(Arena& arena, const ForwardSpec& spec) {
  run_and_check<Forward>(arena, spec, Backend::Native);
}

void check_norm(Device device, const BackwardSpec& spec, Backend served_by) {
  Arena arena(device);
  run_and_check<Backward>(arena, spec, served_by);
}

void check_norm(Arena& arena, const BackwardSpec& spec) {
  run_and_check<Backward>(arena, spec, Backend::Native);
}

void check_in_batches(Device device, const ForwardSpec& spec, const std::vector<Index>& batches) {
  run_in_batches<Forward>(device, spec, batches);
}

void check_in_batches(Device device, const BackwardSpec& spec, const std::vector<Index>& batches) {
  run_in_batches<Backward>(device, spec, batches);
}

}  // namespace fuse8::test
