#include "harness/sources.hpp"

#include <fmt/format.h>

#include <utility>

#include "fuse8/quantize.hpp"
#include "support/reference.hpp"

namespace fuse8::test {
namespace {

// TransformerEngine's F32 tolerance for the smooth activations. The rectifiers round once at most.
Approx with_tolerance(Activation f, double value) {
  if (f == Activation::Relu) return {value};
  if (f == Activation::SquaredRelu) return rounded(value, 0);
  return {value, 1e-6 + 5e-6 * std::fabs(value)};
}

// Many values must pass the clamp.
float spread_for(Activation f) { return f == Activation::ClampedSwish ? 40 : 8; }

struct Operand {
  ConstView view{};
  std::vector<double> values{};
};

Operand random_operand(Arena& arena, const char* label, DType dtype, Shape shape, std::uint64_t seed,
                       float spread = 8) {
  const Matrix& matrix = arena.input(label, dtype, shape).randomize(seed, {.spread = spread});
  return {matrix.view(), matrix.initial()};
}

Operand half_of(const Operand& packed, Index first, Index cols) {
  Operand half{packed.view.columns(first, cols)};
  for (Index i = 0; i < packed.view.rows; ++i) {
    for (Index j = 0; j < cols; ++j) half.values.push_back(packed.values[i * packed.view.cols + first + j]);
  }
  return half;
}

TestSource make_activation(Arena& arena, const SourceSpec& spec, Shape shape) {
  const Operand x = random_operand(arena, "x", spec.dtype, shape, 1, spread_for(spec.f));
  TestSource made{Activated{spec.f, x.view}, {shape, Origin::Activation, spec.dtype}};
  if (spec.kind == Kind::Activated) {
    for (const double value : x.values) made.expected.values.push_back(activation(spec.f, value));
    return made;
  }
  const Operand grad = random_operand(arena, "grad", spec.dtype, shape, 2);
  made.source = ActivationGrad{spec.f, grad.view, x.view};
  for (Index k = 0; k < shape.size(); ++k) {
    made.expected.values.push_back(activation_slope(spec.f, x.values[k]) * Approx{grad.values[k]});
  }
  return made;
}

TestSource make_gated(Arena& arena, const SourceSpec& spec, Shape shape) {
  const Shape wide{shape.rows, 2 * shape.cols};
  Operand a = random_operand(arena, "a", spec.dtype, spec.packed ? wide : shape, 1, spread_for(spec.f));
  const Operand b = spec.packed ? half_of(a, shape.cols, shape.cols)
                                : random_operand(arena, "b", spec.dtype, shape, 2, spread_for(spec.f));
  if (spec.packed) a = half_of(a, 0, shape.cols);

  TestSource made{Gated{spec.f, a.view, b.view}, {shape, Origin::Activation, spec.dtype}};
  std::vector<Approx>& values = made.expected.values;
  const auto factor = [&](Index k) {
    const double value = reference::gate(spec.f, b.values[k]);
    return spec.f == Activation::ClampedSwish ? rounded(value, 0) : Approx{value};
  };
  if (spec.kind == Kind::Gated) {
    for (Index k = 0; k < shape.size(); ++k) values.push_back(activation(spec.f, a.values[k]) * factor(k));
    return made;
  }
  const Operand grad = random_operand(arena, "grad", spec.dtype, shape, 3);
  made.source = GatedGrad{spec.f, grad.view, a.view, b.view};
  made.expected.shape = wide;
  values.resize(wide.size());
  for (Index k = 0; k < shape.size(); ++k) {
    const Index at = k / shape.cols * wide.cols + k % shape.cols;
    values[at] = activation_slope(spec.f, a.values[k]) * Approx{grad.values[k]} * factor(k);
    values[at + shape.cols] = activation(spec.f, a.values[k]) * Approx{grad.values[k]};
    if (reference::gate_slope(spec.f, b.values[k]) == 0) values[at + shape.cols].value *= 0;
  }
  return made;
}

TestSource make_normalized(Arena& arena, const SourceSpec& spec, Shape shape) {
  const Matrix& x = arena.input("x", spec.dtype, shape).randomize(1, {.center = 1});
  const Matrix& gamma = arena.input("gamma", spec.weights, {1, shape.cols}).randomize(2, {.center = 1});
  const Matrix& rsigma =
      arena.input("rsigma", DType::F32, {1, shape.rows}).randomize(3, {.center = 2, .spread = 0.5F});
  Normalized source{
      .x = x.view(), .gamma = gamma.view(), .rsigma = rsigma.view(), .gamma_mode = spec.gamma_mode};
  const Matrix* beta = nullptr;
  std::vector<double> means(shape.rows);
  if (spec.centered) {
    const Matrix& mu = arena.input("mu", DType::F32, {1, shape.rows}).randomize(4);
    beta = &arena.input("beta", spec.weights, {1, shape.cols}).randomize(5);
    source.mu = mu.view();
    source.beta = beta->view();
    means = mu.initial();
  }
  const std::vector<double> factors = rsigma.initial();
  std::vector<RowStatistics> statistics(shape.rows);
  for (Index i = 0; i < shape.rows; ++i) statistics[i] = {{means[i]}, {factors[i]}};
  return {source, normalized(x.initial(), spec.dtype, statistics, gamma, spec.gamma_mode, beta)};
}

TestSource make_dequantized(Arena& arena, const SourceSpec& spec, Shape shape) {
  const Matrix& data = arena.input("data", spec.dtype, shape).randomize(1, {.spread = 400});
  const Direction layout = is_mx(spec.scaling) ? spec.direction : Direction::Rowwise;
  Matrix& scales =
      arena.dense_input("scale_inv", scale_dtype(spec.scaling), scales_shape(spec.scaling, layout, shape));
  if (spec.scaling == Scaling::MXFP8) {
    scales.set_codes({120, 123, 119, 122, 124, 118, 121});
  } else if (spec.scaling == Scaling::MXFP8_2D) {
    scales.set_codes({121});  // Its scales come in equal runs.
  } else {
    scales.randomize(2, {.center = 0.04F, .spread = 0.01F});
  }
  const Dequantized source{data.view(), spec.scaling, as_scales(scales), spec.direction, spec.swizzled};
  return {source, dequantized(source, data, scales)};
}

}  // namespace

std::string describe(const SourceSpec& spec) {
  constexpr const char* kKinds[] = {"Values",    "Activated",  "ActivationGrad", "Gated",
                                    "GatedGrad", "Normalized", "Dequantized"};
  constexpr const char* kFunctions[] = {"Gelu",        "QuickGelu", "Silu",      "Relu",
                                        "SquaredRelu", "Sigmoid",   "ExactGelu", "ClampedSwish"};
  std::string text = fmt::format("{} {}", kKinds[static_cast<int>(spec.kind)], name(spec.dtype));
  if (spec.kind == Kind::Normalized) {
    text += fmt::format(" with {} weights, gamma mode {}, centered {}", name(spec.weights),
                        static_cast<int>(spec.gamma_mode), spec.centered);
  } else if (spec.kind == Kind::Dequantized) {
    text += fmt::format(" from {} {}{}", name(spec.scaling),
                        spec.direction == Direction::Rowwise ? "rowwise" : "columnwise",
                        spec.swizzled ? " swizzled" : "");
  } else if (spec.kind != Kind::Values) {
    text += fmt::format(" {}{}", kFunctions[static_cast<int>(spec.f)], spec.packed ? " packed" : "");
  }
  return text;
}

std::vector<SourceSpec> every_kind() {
  return {{.kind = Kind::Values},
          {.kind = Kind::Activated},
          {.kind = Kind::ActivationGrad},
          {.kind = Kind::Gated, .f = Activation::Silu},
          {.kind = Kind::GatedGrad, .f = Activation::Silu},
          {.kind = Kind::Normalized},
          {.kind = Kind::Dequantized, .dtype = DType::E4M3, .scaling = Scaling::MXFP8}};
}

TestSource values_of(const Matrix& x) { return {Values{x.view()}, exactly(x)}; }

TestSource make_source(Arena& arena, const SourceSpec& spec, Shape shape) {
  switch (spec.kind) {
    case Kind::Activated:
    case Kind::ActivationGrad:
      return make_activation(arena, spec, shape);
    case Kind::Gated:
    case Kind::GatedGrad:
      return make_gated(arena, spec, shape);
    case Kind::Normalized:
      return make_normalized(arena, spec, shape);
    case Kind::Dequantized:
      return make_dequantized(arena, spec, shape);
    default:
      return values_of(arena.input("x", spec.dtype, shape).randomize(1));
  }
}

Approx activation(Activation f, double x) { return with_tolerance(f, reference::activation(f, x)); }
Approx activation_slope(Activation f, double x) {
  return with_tolerance(f, reference::activation_slope(f, x));
}

std::vector<Approx> effective_gamma(const Matrix& gamma, GammaMode mode) {
  std::vector<Approx> factors = exactly(gamma).values;
  for (Approx& g : factors) {
    if (mode != GammaMode::Plain) g.value = static_cast<float>(g.value + 1);
    if (mode == GammaMode::ZeroCenteredRounded) g.value = reference::round_to(gamma.dtype(), g.value);
  }
  return factors;
}

Expected normalized(const std::vector<double>& x, DType dtype, const std::vector<RowStatistics>& statistics,
                    const Matrix& gamma, GammaMode mode, const Matrix* beta) {
  const Index cols = gamma.shape().cols;
  const std::vector<Approx> g = effective_gamma(gamma, mode);
  const std::vector<Approx> shift = beta != nullptr ? exactly(*beta).values : std::vector<Approx>(cols);
  Expected z{Shape{std::ssize(statistics), cols}, Origin::Norm, dtype};
  z.values.reserve(x.size());
  for (Index i = 0; i < z.shape.rows; ++i) {
    for (Index j = 0; j < cols; ++j) {
      z.values.push_back((Approx{x[i * cols + j]} - statistics[i].mu) * statistics[i].rsigma * g[j] +
                         shift[j]);
    }
  }
  return z;
}

Expected dequantized(const Dequantized& source, const Matrix& data, const Matrix& scales) {
  const bool mx = is_mx(source.scaling);
  std::vector<double> factors = scales.values();
  if (mx) {
    for (double& factor : factors) factor = reference::e8m0_value(static_cast<int>(factor));
  }
  const std::vector<double> stored = data.values();
  const Index cols = data.shape().cols;
  const Scales layout{nullptr, source.scale_inv.rows, source.scale_inv.cols};
  Expected expected{data.shape(), Origin::Exact};
  for (Index k = 0; k < std::ssize(stored); ++k) {
    const Index at = reference::scale_offset(source.scaling, mx ? source.direction : Direction::Rowwise,
                                             source.swizzled, layout, k / cols, k % cols);
    expected.values.push_back({static_cast<float>(stored[k] * factors.at(at))});
  }
  return expected;
}

Launch prepare_dbias(Arena& arena, const Source& source, const Output& out, const ColumnSums& dbias) {
  const Workspace workspace = arena.workspace(quantize_dbias_workspace_size(source, out, dbias));
  return [=](Context context) {
    context.workspace = workspace;
    quantize_dbias(source, out, dbias, context);
  };
}

void check_quantize(Device device, const TestSource& source, const OutputSpec& spec,
                    std::optional<SumsSpec> dbias, Context context) {
  Arena arena(device);
  check_quantize(arena, source, spec, dbias, context);
}

void check_quantize(Arena& arena, const TestSource& source, const OutputSpec& spec,
                    std::optional<SumsSpec> dbias, Context context) {
  const Shape shape = source.expected.shape;
  const Trace trace(fmt::format("{} into {}, dbias {}{}", describe(shape), describe(spec),
                                dbias.has_value() ? name(dbias->dtype) : "absent",
                                dbias.has_value() && dbias->accumulate ? " accumulated" : ""));
  const TestOutput out(arena, spec, shape);
  if (dbias.has_value()) {
    const TestSums sums(arena, "dbias", *dbias, shape.cols);
    prepare_dbias(arena, source.source, out.get(), sums.get())(context);
    sums.check(source.expected);
  } else {
    quantize(source.source, out.get(), context);
  }
  out.check(source.expected);
  arena.expect_intact();
}

void check_many(Device device, DType dtype, const std::vector<Shape>& shapes, OutputSpec spec) {
  Arena arena(device);
  check_many(arena, dtype, shapes, spec);
}

void check_many(Arena& arena, DType dtype, const std::vector<Shape>& shapes, OutputSpec spec,
                Context context) {
  const Trace trace(fmt::format("{} {} tensors into {}", shapes.size(), name(dtype), describe(spec)));
  std::vector<ConstView> inputs;
  std::vector<Output> outputs;
  std::vector<std::pair<TestOutput, Expected>> results;
  for (const Shape shape : shapes) {
    const Matrix& x = arena.input("x", dtype, shape).randomize(inputs.size());
    if (spec.scale.has_value()) *spec.scale *= 0.99F;
    if (spec.amax.has_value()) *spec.amax += 0.001F;
    results.emplace_back(TestOutput(arena, spec, shape), exactly(x));
    inputs.emplace_back(x.view());
    outputs.push_back(results.back().first.get());
  }
  quantize_many(inputs, outputs, context);
  for (std::size_t k = 0; k < shapes.size(); ++k) {
    const Trace tensor(fmt::format("tensor {}, {}", k, describe(shapes[k])));
    results[k].first.check(results[k].second);
  }
  arena.expect_intact();
}

void check_dequantize(Arena& arena, const OutputSpec& spec, Shape shape, DType dtype, Context context) {
  const Trace trace(fmt::format("dequantize {} {} into {}", describe(shape), describe(spec), name(dtype)));
  const Matrix& x = arena.input("x", DType::BF16, shape).randomize(1);
  const TestOutput stored(arena, spec, shape);
  quantize(Values{x.view()}, stored.get());
  const Snapshot before = stored.snapshot();
  const Matrix& out = arena.output("out", dtype, shape);
  dequantize(stored.get(), out.view(), context);

  const Direction from = spec.directions == Directions::Columns ? Direction::Columnwise : Direction::Rowwise;
  const Dequantized layout{{}, spec.scaling, as_scales(stored.scales(from)), from, spec.swizzled};
  Expected expected = dequantized(layout, stored.data(from), stored.scales(from));
  if (from == Direction::Columnwise && !is_mx(spec.scaling)) {
    const std::vector<Approx> values = expected.values;
    for (Index k = 0; k < shape.size(); ++k) {
      expected.values[k] = values[k % shape.cols * shape.rows + k / shape.cols];
    }
  }
  expect_values(out, expected);
  expect_same_bits(stored.snapshot(), before);
  arena.expect_intact();
}

}  // namespace fuse8::test
