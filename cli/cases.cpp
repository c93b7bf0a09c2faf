#include "cli/cases.hpp"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <stdexcept>

#include "cli/parse.hpp"

namespace fuse8::cli {
namespace {

constexpr Norm kRms = Norm::Rms;
constexpr Activation kSilu = Activation::Silu;
constexpr Scaling kBlock = Scaling::Block1D;

constexpr Case kCoreCases[] = {
    {.name = "ln_fwd", .op = Op::NormForward, .fp8 = false, .columnwise = false},
    {.name = "ln_fwd_fp8", .op = Op::NormForward, .columnwise = false},
    {.name = "ln_fwd_fp8_t", .op = Op::NormForward},
    {.name = "ln_fwd_block_t", .op = Op::NormForward, .scaling = kBlock},
    {.name = "rms_fwd_fp8_t", .op = Op::NormForward, .norm = kRms},
    {.name = "ln_bwd", .op = Op::NormBackward, .fp8 = false, .columnwise = false},
    {.name = "ln_bwd_add", .op = Op::NormBackward, .fp8 = false, .columnwise = false, .add = true},
    {.name = "rms_bwd_add",
     .op = Op::NormBackward,
     .norm = kRms,
     .fp8 = false,
     .columnwise = false,
     .add = true},
    {.name = "transpose_fp8", .op = Op::Transpose},
    {.name = "transpose_bf16", .op = Op::Transpose, .fp8 = false},
    {.name = "cast_t", .op = Op::Cast},
    {.name = "cast_t_block", .op = Op::Cast, .scaling = kBlock},
    {.name = "cast_t_dbias", .op = Op::Cast, .dbias = true},
    {.name = "fp8_t_dbias", .op = Op::Transpose, .dbias = true},
    {.name = "cast_t_dbias_dgelu", .op = Op::ActivationGrad, .dbias = true},
    {.name = "cast_t_dbias_dsilu", .op = Op::ActivationGrad, .f = kSilu, .dbias = true},
    {.name = "dgeglu_cast_t", .op = Op::GatedGrad},
    {.name = "dswiglu_cast_t", .op = Op::GatedGrad, .f = kSilu},
    {.name = "multi_cast_t", .op = Op::CastMany},
};

constexpr Case kRecipeCases[] = {
    {.name = "cast_mxfp8", .op = Op::Cast, .scaling = Scaling::MXFP8, .swizzled = true},
    {.name = "cast_t_block2d", .op = Op::Cast, .scaling = Scaling::Block2D},
    {.name = "cast_t_current", .op = Op::Cast, .scaling = Scaling::Current},
    {.name = "rms_fwd_current_t", .op = Op::NormForward, .norm = kRms, .scaling = Scaling::Current},
    {.name = "rms_fwd_fp8", .op = Op::NormForward, .norm = kRms, .columnwise = false},
    {.name = "rms_bwd", .op = Op::NormBackward, .norm = kRms, .fp8 = false, .columnwise = false},
    {.name = "rms_fwd_block_t", .op = Op::NormForward, .norm = kRms, .scaling = kBlock},
    {.name = "rms_fwd_mxfp8", .op = Op::NormForward, .norm = kRms, .scaling = Scaling::MXFP8},
    {.name = "add_rms_fwd_fp8_t", .op = Op::NormForward, .norm = kRms, .add = true},
    {.name = "gelu_cast_t", .op = Op::Activated},
    {.name = "swiglu_cast_t", .op = Op::Gated, .f = kSilu},
    {.name = "swiglu_block_t", .op = Op::Gated, .f = kSilu, .scaling = kBlock},
    {.name = "dswiglu_block_t", .op = Op::GatedGrad, .f = kSilu, .scaling = kBlock},
    {.name = "dgelu_dbias_block_t", .op = Op::ActivationGrad, .scaling = kBlock, .dbias = true},
};

constexpr Case kModelCases[] = {
    {.name = "rope_fwd", .op = Op::Rotary, .fp8 = false, .columnwise = false},
    {.name = "qk_norm_rope_fwd", .op = Op::Rotary, .fp8 = false, .columnwise = false, .qk_norm = true},
    {.name = "drope_cast_t", .op = Op::RotaryGrad},
    {.name = "qk_norm_rope_bwd",
     .op = Op::QkNormBackward,
     .fp8 = false,
     .columnwise = false,
     .qk_norm = true},
    {.name = "loss_fwd", .op = Op::LossForward, .fp8 = false, .columnwise = false},
    {.name = "loss_bwd", .op = Op::LossBackward, .fp8 = false, .columnwise = false},
    {.name = "rms_fwd_then_add",
     .op = Op::NormThenAdd,
     .norm = kRms,
     .fp8 = false,
     .columnwise = false,
     .add = true},
    {.name = "exact_gelu_cast_t", .op = Op::Activated, .f = Activation::ExactGelu},
    {.name = "dexact_gelu_dbias_cast_t", .op = Op::ActivationGrad, .f = Activation::ExactGelu, .dbias = true},
    {.name = "clamped_swiglu_cast_t", .op = Op::Gated, .f = Activation::ClampedSwish},
    {.name = "dclamped_swiglu_cast_t", .op = Op::GatedGrad, .f = Activation::ClampedSwish},
};

constexpr std::array<std::string_view, 6> kDTypeNames{"f32", "f16", "bf16", "e4m3", "e5m2", "byte"};

// These keep every byte count far from overflow, and are beyond any device's memory.
constexpr std::int64_t kMostElements = std::int64_t{1} << 40;
constexpr std::int64_t kWidestSweep = std::int64_t{1} << 20;

bool matches(const std::string& pattern, const Case& c) {
  return pattern == name_of(group_of(c)) || fnmatch(pattern.c_str(), std::string(c.name).c_str(), 0) == 0;
}

Shape parse_shape(const std::string& word) {
  const auto extents = parse_integers<std::int64_t>(word, 'x');
  if (extents.size() != 2 || extents[0] < 1 || extents[1] < 1) {
    throw std::invalid_argument(
        fmt::format("'{}' is no shape: give ROWSxCOLS, both 1 or more, or 'regular' or 'all'", word));
  }
  if (extents[0] > kMostElements / extents[1]) {
    throw std::invalid_argument(fmt::format("shape {} has more than 2^40 elements", word));
  }
  return {extents[0], extents[1]};
}

}  // namespace

std::span<const Case> cases_of(Group group) {
  if (group == Group::Core) return kCoreCases;
  if (group == Group::Recipe) return kRecipeCases;
  return kModelCases;
}

Group group_of(const Case& c) {
  return *std::ranges::find_if(kGroups, [&](Group group) {
    return group == kGroups.back() || std::ranges::count(cases_of(group), c.name, &Case::name) > 0;
  });
}

std::string_view name_of(Group group) {
  constexpr std::array<std::string_view, kGroups.size()> kNames{"core", "recipe", "model"};
  return kNames.at(static_cast<std::size_t>(group));
}

std::vector<Shape> model_shapes(const Case& c) {
  if (c.is_rotary()) return {{8192, 3072}, {8192, 4096}, {4096, 6144}};
  if (c.is_loss()) return {{4096, 50257}, {2048, 128256}, {2048, 151936}};
  if (c.op == Op::NormThenAdd) return {{8192, 1152}, {8192, 2048}, {8192, 4096}};
  return {{8192, c.is_gated() ? 2880 : 3072}, {8192, 8192}};
}

std::vector<const Case*> select_cases(const std::vector<std::string>& patterns) {
  std::vector<const Case*> selected;
  std::string names;
  for (const Group group : kGroups) {
    for (const Case& c : cases_of(group)) {
      names += fmt::format(" {}", c.name);
      if (std::any_of(patterns.begin(), patterns.end(),
                      [&](const std::string& p) { return matches(p, c); })) {
        selected.push_back(&c);
      }
    }
  }
  for (const std::string& pattern : patterns) {
    if (std::none_of(selected.begin(), selected.end(), [&](const Case* c) { return matches(pattern, *c); })) {
      throw std::invalid_argument(fmt::format("no case matches '{}'; the cases are{}", pattern, names));
    }
  }
  return selected;
}

std::size_t index_of(Shape shape) {
  return static_cast<std::size_t>(std::find(kShapes.begin(), kShapes.end(), shape) - kShapes.begin());
}

ShapeClass class_of(Shape shape) {
  const std::size_t index = index_of(shape);
  if (index < 8) return ShapeClass::Regular;
  if (index < 10) return ShapeClass::SmallOrRagged;
  return index < kShapes.size() ? ShapeClass::Odd : ShapeClass::Other;
}

std::string_view name_of(ShapeClass shape_class) {
  constexpr std::array<std::string_view, 4> kNames{"regular", "small+ragged", "odd", "other"};
  return kNames.at(static_cast<std::size_t>(shape_class));
}

std::string name_of(Shape shape) { return fmt::format("{}x{}", shape.rows, shape.cols); }

std::vector<Shape> parse_shapes(const std::vector<std::string>& words) {
  std::vector<Shape> shapes;
  const auto add = [&](Shape shape) {
    if (std::find(shapes.begin(), shapes.end(), shape) == shapes.end()) shapes.push_back(shape);
  };
  for (const std::string& word : words) {
    if (word != "all" && word != "regular") {
      add(parse_shape(word));
      continue;
    }
    for (const Shape shape : kShapes) {
      if (word == "all" || class_of(shape) == ShapeClass::Regular) add(shape);
    }
  }
  return shapes;
}

std::vector<std::int64_t> parse_widths(const std::string& range) {
  const auto numbers = parse_integers<int>(range, ':');
  if (numbers.size() != 3 || numbers[0] < 1 || numbers[1] < numbers[0] || numbers[1] > kWidestSweep ||
      numbers[2] < 1) {
    throw std::invalid_argument(fmt::format(
        "'{}' is no range of widths: give FIRST:LAST:STEP with 1 <= FIRST <= LAST <= {} and STEP >= 1", range,
        kWidestSweep));
  }
  std::vector<std::int64_t> widths;
  for (std::int64_t width = numbers[0]; width <= numbers[1]; width += numbers[2]) widths.push_back(width);
  return widths;
}

std::string_view name_of(DType dtype) { return kDTypeNames.at(static_cast<std::size_t>(dtype)); }

DType parse_dtype(std::string_view name) {
  for (std::size_t k = 0; k < kDTypeNames.size(); ++k) {
    if (kDTypeNames[k] == name) return static_cast<DType>(k);
  }
  throw std::invalid_argument(fmt::format("'{}' is no dtype", name));
}

}  // namespace fuse8::cli
