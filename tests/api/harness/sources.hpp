// Builds any `Source` over random data, with the values that it stands for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fuse8/source.hpp"
#include "harness/outputs.hpp"

namespace fuse8::test {

inline constexpr Activation kActivations[] = {
    Activation::Gelu,        Activation::QuickGelu, Activation::Silu,      Activation::Relu,
    Activation::SquaredRelu, Activation::Sigmoid,   Activation::ExactGelu, Activation::ClampedSwish};
inline constexpr GammaMode kGammaModes[] = {GammaMode::Plain, GammaMode::ZeroCentered,
                                            GammaMode::ZeroCenteredRounded};

enum class Kind : std::uint8_t {
  Values,
  Activated,
  ActivationGrad,
  Gated,
  GatedGrad,
  Normalized,
  Dequantized
};

struct SourceSpec {
  Kind kind = Kind::Values;
  DType dtype = DType::BF16;
  Activation f = Activation::Gelu;
  bool packed = false;  // The halves of a gate are columns of one matrix.
  // For `Normalized`.
  DType weights = DType::BF16;
  GammaMode gamma_mode = GammaMode::Plain;
  bool centered = true;  // With mu and beta.
  // For `Dequantized`.
  Scaling scaling = Scaling::PerTensor;
  Direction direction = Direction::Rowwise;
  bool swizzled = false;
};

std::string describe(const SourceSpec& spec);

// One source of each kind, in BF16 or E4M3.
std::vector<SourceSpec> every_kind();

struct TestSource {
  Source source{};
  Expected expected{};
};

// `shape` is that of the inputs.
TestSource make_source(Arena& arena, const SourceSpec& spec, Shape shape);
TestSource values_of(const Matrix& x);

Approx activation(Activation f, double x);
Approx activation_slope(Activation f, double x);

// What a norm multiplies by.
std::vector<Approx> effective_gamma(const Matrix& gamma, GammaMode mode);

// The statistics of one row. RMSNorm's mu is 0.
struct RowStatistics {
  Approx mu{};
  Approx rsigma{};
};

// A norm's output from given statistics. `beta` may be null.
Expected normalized(const std::vector<double>& x, DType dtype, const std::vector<RowStatistics>& statistics,
                    const Matrix& gamma, GammaMode mode, const Matrix* beta);

// The values of a `Dequantized` source, from what its buffers hold now.
Expected dequantized(const Dequantized& source, const Matrix& data, const Matrix& scales);

// Quantizes on new buffers, with column sums if asked, and checks all that the call stored.
void check_quantize(Device device, const TestSource& source, const OutputSpec& spec,
                    std::optional<SumsSpec> dbias = std::nullopt, Context context = {});
void check_quantize(Arena& arena, const TestSource& source, const OutputSpec& spec,
                    std::optional<SumsSpec> dbias = std::nullopt, Context context = {});

// The same for `quantize_many`. Each tensor has its own values, scale and old amax.
void check_many(Device device, DType dtype, const std::vector<Shape>& shapes, OutputSpec spec);
void check_many(Arena& arena, DType dtype, const std::vector<Shape>& shapes, OutputSpec spec,
                Context context = {});

// Quantizes random values as `spec` says, and checks what `dequantize` makes of the result.
void check_dequantize(Arena& arena, const OutputSpec& spec, Shape shape, DType dtype, Context context = {});

// Binds a workspace of exactly the queried size.
Launch prepare_dbias(Arena& arena, const Source& source, const Output& out, const ColumnSums& dbias);

}  // namespace fuse8::test
