// What the benchmark measures: its cases and shapes. docs/performance.md has the method.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "fuse8/norm.hpp"

namespace fuse8::cli {

using std::int64_t;

// clang-format off
enum class Op : std::uint8_t {
  NormForward, NormBackward, Transpose, Cast, CastMany, Activated, ActivationGrad, Gated, GatedGrad,
  Rotary, RotaryGrad, QkNormBackward, LossForward, LossBackward, NormThenAdd,
  CastGroups, Gather, RoutedGated, RoutedGatedGrad, Combine
};
// clang-format on

struct Case {
  std::string_view name{};
  Op op = Op::Cast;
  Norm norm = Norm::Layer;
  Activation f = Activation::Gelu;
  Scaling scaling = Scaling::PerTensor;
  bool fp8 = true;        // Otherwise the output has the input's dtype. A transpose's input is FP8 too.
  bool columnwise = fp8;  // Beside the rowwise output, which all but the transposes have.
  bool dbias = false;
  bool add = false;  // A residual before the norm, or a gradient added to dx.
  bool swizzled = false;
  bool qk_norm = false;
  // "core" has published peer scores, "recipe" the other scalings and sources, and "model" the rest of a
  // step.
  std::string_view group{};

  [[nodiscard]] constexpr bool is_rotary() const { return op >= Op::Rotary && op <= Op::QkNormBackward; }
  [[nodiscard]] constexpr bool is_loss() const { return op == Op::LossForward || op == Op::LossBackward; }
  [[nodiscard]] constexpr bool is_routed() const { return op >= Op::CastGroups; }
  [[nodiscard]] constexpr bool is_norm() const { return op == Op::NormForward || op == Op::NormBackward; }
  [[nodiscard]] constexpr bool is_gated() const {
    return op == Op::Gated || op == Op::GatedGrad || op == Op::RoutedGated || op == Op::RoutedGatedGrad;
  }
  [[nodiscard]] constexpr bool has_block_scales() const {
    return scaling != Scaling::PerTensor && scaling != Scaling::Current;
  }
};

// For a gated case, `cols` is the width of one half. For a routed one, `rows` counts the choices.
struct Shape {
  int64_t rows = 0;
  int64_t cols = 0;
  friend constexpr bool operator==(const Shape&, const Shape&) = default;
};

// clang-format off
inline constexpr std::array<Shape, 11> kShapes{{
    {32768, 768}, {16384, 2048}, {8192, 4096}, {8192, 7168}, {8192, 8192}, {4096, 12288}, {4096, 16384},
    {262144, 128}, {2048, 2048}, {8200, 4104}, {4099, 3001}}};
// clang-format on

struct Formats {
  DType input = DType::BF16;
  DType fp8 = DType::E4M3;
  friend constexpr bool operator==(const Formats&, const Formats&) = default;
};

struct Cell {
  const Case* test = nullptr;
  Shape shape{};
  bool swept = false;  // It is part of a sweep of widths.
  friend constexpr bool operator==(const Cell&, const Cell&) = default;

  // "regular", "small+ragged" or "odd" for `kShapes`, and else "swept" or "other".
  [[nodiscard]] std::string_view shape_class() const;
};

// The cases that match any of the globs, groups or "norms", in the table's order. A pattern with no match
// throws.
std::vector<const Case*> select_cases(const std::vector<std::string>& patterns);

// Each word is ROWSxCOLS, "regular" or "all". With none, those for a GPU: real models' for a model case.
std::vector<Shape> parse_shapes(const std::vector<std::string>& words, const Case& c);
// Each word is FIRST:LAST:STEP, or "all" for the sweep that has targets.
std::vector<int64_t> parse_widths(const std::vector<std::string>& words);
// The integers between the separators; none at all if any piece is something else.
std::vector<int64_t> parse_integers(std::string_view text, char separator);

std::string name_of(Shape shape);
std::string_view name_of(DType dtype);
DType parse_dtype(std::string_view name);

}  // namespace fuse8::cli
