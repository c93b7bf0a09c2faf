// The error of each operation against FP64, with F32 in and out. It prints the rows of the docs' table.
#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "harness/draws.hpp"
#include "harness/norms.hpp"
#include "harness/target.hpp"
#include "support/reference.hpp"

namespace fuse8::test {
namespace {

using Doubles = std::vector<double>;

// About 16 units in the last place for a value, and twice that for a sum over 512 rows.
constexpr double kValueBound = 2e-6;
constexpr double kSumBound = 4e-6;

constexpr Shape kShape{512, 4096};
constexpr OutputSpec kRowwiseF32{.dtype = DType::F32, .directions = Directions::Rows};

// Relative to the right value, or to the root mean square of them all where that is larger: a result that
// cancels to nearly nothing has no relative accuracy in any precision.
double largest_error(const Doubles& got, const Doubles& wanted) {
  double squares = 0;
  for (const double value : wanted) squares += value * value;
  const double typical = std::sqrt(squares / static_cast<double>(wanted.size()));
  double largest = 0;
  for (std::size_t k = 0; k < wanted.size(); ++k) {
    const double error = std::fabs(got.at(k) - wanted[k]) / std::max(std::fabs(wanted[k]), typical);
    if (std::isnan(error)) return std::numeric_limits<double>::infinity();
    largest = std::max(largest, error);
  }
  return largest;
}

class Accuracy : public OnTarget {
 protected:
  static void report(const std::string& operation, const char* result, const Matrix& got,
                     const Doubles& wanted, double bound) {
    const double error = largest_error(got.values(), wanted);
    fmt::print("| {} | {} | {} | {:.1e} | {:.0e} |\n", operation, result, device().is_cuda() ? "CUDA" : "CPU",
               error, bound);
    EXPECT_LE(error, bound) << operation << ": " << result;
  }
};
FUSE8_RUN_ON(Accuracy, Target::Cpu, Target::Cuda);

// Gives the matrix uniform values, and returns them as they were stored.
Doubles set_uniform(Matrix& matrix, std::uint64_t seed, double center, double spread) {
  Dice dice(seed, 0);
  Doubles values(matrix.shape().size());
  for (double& value : values)
    value = center + spread * (static_cast<double>(dice.bits() >> 11U) * 0x1p-52 - 1);
  return matrix.set(values).initial();
}

struct Standardized {
  Doubles mu;
  Doubles rsigma;
  Doubles y;
};

Standardized standardized(const Doubles& x, Shape shape, const NormOptions& options) {
  const auto width = static_cast<double>(shape.cols);
  Standardized rows{Doubles(shape.rows), Doubles(shape.rows), x};
  for (Index i = 0; i < shape.rows; ++i) {
    double* const y = &rows.y[i * shape.cols];
    double sum = 0;
    for (Index j = 0; j < shape.cols; ++j) sum += y[j];
    rows.mu[i] = options.kind == Norm::Layer ? sum / width : 0;
    double squares = 0;
    for (Index j = 0; j < shape.cols; ++j) squares += (y[j] - rows.mu[i]) * (y[j] - rows.mu[i]);
    rows.rsigma[i] = 1 / std::sqrt(squares / width + options.epsilon);
    for (Index j = 0; j < shape.cols; ++j) y[j] = (y[j] - rows.mu[i]) * rows.rsigma[i];
  }
  return rows;
}

const char* norm_name(Norm kind) { return kind == Norm::Layer ? "LayerNorm" : "RMSNorm"; }

Forward f32_forward(Arena& arena, Shape shape, const NormOptions& options,
                    const OutputSpec& z = kRowwiseF32) {
  return Forward(arena,
                 {.shape = shape, .options = options, .dtype = DType::F32, .weights = DType::F32, .z = z});
}

TEST_P(Accuracy, NormForward) {
  for (const Norm kind : kNorms) {
    Arena arena(device());
    const Forward call = f32_forward(arena, kShape, {.kind = kind});
    const Standardized rows = standardized(set_uniform(*call.x, 1, 1, 4), kShape, call.spec.options);
    const Doubles gamma = set_uniform(*call.gamma, 2, 1, 0.5);
    const Doubles beta = call.beta != nullptr ? set_uniform(*call.beta, 3, 0, 1) : Doubles(kShape.cols);
    call();

    Doubles z = rows.y;
    for (Index k = 0; k < kShape.size(); ++k) z[k] = z[k] * gamma[k % kShape.cols] + beta[k % kShape.cols];
    report(norm_name(kind), "`z`", call.z.data(), z, kValueBound);
    if (call.mu != nullptr) report(norm_name(kind), "`mu`", *call.mu, rows.mu, kValueBound);
    report(norm_name(kind), "`rsigma`", *call.rsigma, rows.rsigma, kValueBound);
  }
}

TEST_P(Accuracy, NormBackward) {
  const auto width = static_cast<double>(kShape.cols);
  for (const Norm kind : kNorms) {
    Arena arena(device());
    const Backward call(arena, {.shape = kShape,
                                .options = {.kind = kind},
                                .dtype = DType::F32,
                                .weights = DType::F32,
                                .dz = DType::F32});
    const Standardized rows = standardized(set_uniform(*call.x, 1, 1, 4), kShape, call.spec.options);
    const Doubles gamma = set_uniform(*call.gamma, 2, 1, 0.5);
    const Doubles dz = set_uniform(*call.dz, 3, 0, 1);
    call.set_statistics();
    call();

    Doubles dx(dz.size());
    Doubles dgamma(gamma.size());
    Doubles dbeta(gamma.size());
    for (Index i = 0; i < kShape.rows; ++i) {
      const double* const y = &rows.y[i * kShape.cols];
      const double* const grad = &dz[i * kShape.cols];
      double mean_d = 0;
      double mean_dy = 0;
      for (Index j = 0; j < kShape.cols; ++j) {
        if (kind == Norm::Layer) mean_d += gamma[j] * grad[j] / width;
        mean_dy += gamma[j] * grad[j] * y[j] / width;
        dgamma[j] += grad[j] * y[j];
        dbeta[j] += grad[j];
      }
      for (Index j = 0; j < kShape.cols; ++j) {
        dx[i * kShape.cols + j] = rows.rsigma[i] * (gamma[j] * grad[j] - y[j] * mean_dy - mean_d);
      }
    }
    report(norm_name(kind), "`dx`", *call.dx, dx, kValueBound);
    if (call.dgamma.has_value())
      report(norm_name(kind), "`dgamma`", call.dgamma->matrix(), dgamma, kSumBound);
    if (call.dbeta.has_value()) report(norm_name(kind), "`dbeta`", call.dbeta->matrix(), dbeta, kSumBound);
  }
}

TEST_P(Accuracy, Activations) {
  constexpr const char* kNames[] = {"`Gelu`",        "`QuickGelu`", "`Silu`",      "`Relu`",
                                    "`SquaredRelu`", "`Sigmoid`",   "`ExactGelu`", "`ClampedSwish`"};
  constexpr Shape kSample{256, 1024};
  Arena arena(device());
  Matrix& x = arena.input("x", DType::F32, kSample);
  const Matrix& ones = arena.input("grad", DType::F32, kSample).set({1.0});
  const Matrix& out = arena.output("out", DType::F32, kSample);
  const Doubles inputs = set_uniform(x, 1, 0, 8);
  for (const Activation f : kActivations) {
    const double bound = f == Activation::Relu ? 0 : kValueBound;
    Doubles wanted = inputs;
    for (double& value : wanted) value = reference::activation(f, value);
    quantize(Activated{f, x.view()}, {.rowwise = out.view()});
    report(kNames[static_cast<int>(f)], "value", out, wanted, bound);

    wanted = inputs;
    for (double& value : wanted) value = reference::activation_slope(f, value);
    quantize(ActivationGrad{f, ones.view(), x.view()}, {.rowwise = out.view()});
    report(kNames[static_cast<int>(f)], "gradient", out, wanted, bound);
  }
}

TEST_P(Accuracy, Dbias) {
  Arena arena(device());
  Matrix& x = arena.input("x", DType::F32, kShape);
  const Doubles terms = set_uniform(x, 1, 0, 1);
  const TestSums dbias(arena, "dbias", {}, kShape.cols);
  prepare_dbias(arena, Values{x.view()}, {}, dbias.get())({});
  Doubles sums(kShape.cols);
  for (Index k = 0; k < kShape.size(); ++k) sums[k % kShape.cols] += terms[k];
  report("Cast", "`dbias`", dbias.matrix(), sums, kSumBound);
}

// The squared deviations of a row are summed in FP32. They cannot overflow while |x| is at most 2^62 /
// sqrt(C), and lose nothing to underflow while variance + epsilon is at least 2^-126. The mean does not
// matter.
TEST_P(Accuracy, TheVarianceIsRightThroughoutItsRange) {
  for (const Index cols : {64, 541, 4096, 65536}) {
    const Shape shape{4, cols};
    const auto largest = static_cast<float>(0x1p62 / std::sqrt(static_cast<double>(cols)));
    for (const Distribution values :
         {Distribution{0, largest}, Distribution{0, 0x1p-61F}, Distribution{0x1p20F, 1}}) {
      for (const Norm kind : kNorms) {
        if (kind == Norm::Rms && values.center != 0) continue;
        // On the GPU the directions choose between the two kernels.
        for (const Directions directions : {Directions::Rows, Directions::Both}) {
          Arena arena(device());
          const Forward call = f32_forward(arena, shape, {.kind = kind, .epsilon = 0},
                                           {.dtype = DType::F32, .directions = directions});
          const Doubles x = set_uniform(*call.x, 1, values.center, values.spread);
          call();
          EXPECT_LE(largest_error(call.rsigma->values(), standardized(x, shape, call.spec.options).rsigma),
                    kValueBound)
              << describe(call.spec) << ", values within " << values.spread << " of " << values.center;
        }
      }
    }
  }
}

}  // namespace
}  // namespace fuse8::test
