// What the benchmark measures: its cases and shapes. docs/performance.md has the method.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fuse8/norm.hpp"

namespace fuse8::cli {

enum class Op : std::uint8_t {
  NormForward,
  NormBackward,
  Transpose,
  Cast,
  CastMany,
  Activated,
  ActivationGrad,
  Gated,
  GatedGrad,
  // These are checked in whole rows.
  Rotary,
  RotaryGrad,
  QkNormBackward,
  LossForward,
  LossBackward,
  NormThenAdd,
};

// Core cases have published peer scores. Recipe cases cover the other scalings and sources. Model cases
// are the rest of a training step, at shapes of their own.
enum class Group : std::uint8_t { Core, Recipe, Model };
inline constexpr std::array kGroups{Group::Core, Group::Recipe, Group::Model};

struct Case {
  std::string_view name{};
  Op op = Op::Cast;
  Norm norm = Norm::Layer;
  Activation f = Activation::Gelu;
  Scaling scaling = Scaling::PerTensor;
  bool fp8 = true;         // Otherwise the output has the input's dtype. A transpose's input is FP8 too.
  bool columnwise = true;  // Beside the rowwise output, which all but the transposes have.
  bool dbias = false;
  bool add = false;  // A residual before the norm, or a gradient added to dx.
  bool swizzled = false;
  bool qk_norm = false;

  [[nodiscard]] constexpr bool is_rotary() const { return op >= Op::Rotary && op <= Op::QkNormBackward; }
  [[nodiscard]] constexpr bool is_loss() const { return op == Op::LossForward || op == Op::LossBackward; }
  [[nodiscard]] constexpr bool needs_whole_rows() const { return op >= Op::Rotary; }
  [[nodiscard]] constexpr bool is_norm() const { return op == Op::NormForward || op == Op::NormBackward; }
  [[nodiscard]] constexpr bool is_gated() const { return op == Op::Gated || op == Op::GatedGrad; }
  [[nodiscard]] constexpr bool has_block_scales() const {
    return scaling != Scaling::PerTensor && scaling != Scaling::Current;
  }
};

std::span<const Case> cases_of(Group group);
Group group_of(const Case& c);
std::string_view name_of(Group group);

// The cases that match any of the globs or group names, in the table's order. A pattern with no match throws.
std::vector<const Case*> select_cases(const std::vector<std::string>& patterns);

// For a gated case, `cols` is the width of one half.
struct Shape {
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  friend constexpr bool operator==(const Shape&, const Shape&) = default;
};

inline constexpr std::array<Shape, 11> kShapes{{{32768, 768},
                                                {16384, 2048},
                                                {8192, 4096},
                                                {8192, 7168},
                                                {8192, 8192},
                                                {4096, 12288},
                                                {4096, 16384},
                                                {262144, 128},
                                                {2048, 2048},
                                                {8200, 4104},
                                                {4099, 3001}}};

// Those of real models, for a model case.
std::vector<Shape> model_shapes(const Case& c);

enum class ShapeClass : std::uint8_t { Regular, SmallOrRagged, Odd, Other };

// The position in `kShapes`, or its size for any other shape.
std::size_t index_of(Shape shape);
ShapeClass class_of(Shape shape);
std::string_view name_of(ShapeClass shape_class);
std::string name_of(Shape shape);

// Each word is ROWSxCOLS, "regular" or "all".
std::vector<Shape> parse_shapes(const std::vector<std::string>& words);

// FIRST:LAST:STEP
std::vector<std::int64_t> parse_widths(const std::string& range);

struct Formats {
  DType input = DType::BF16;
  DType fp8 = DType::E4M3;
  friend constexpr bool operator==(const Formats&, const Formats&) = default;
};

std::string_view name_of(DType dtype);
DType parse_dtype(std::string_view name);

}  // namespace fuse8::cli
