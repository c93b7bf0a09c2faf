#include "cli/targets.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "cli/summary.hpp"

namespace fuse8::cli {
namespace {

// Scores in hundredths, in the order of kShapes; 0 where a peer refuses or was not measured.
struct Published {
  std::string_view name;
  std::array<int, kShapes.size()> transformer_engine;
  std::array<int, kShapes.size()> best_other;  // Where it is higher.
};

// BF16 to E4M3 on an H100 80GB HBM3 with CUDA 13.0: TransformerEngine 2.20.0.dev0, and the best of
// cuDNN 9.19, PyTorch 2.11 (eager and compiled) and Liger-Kernel.
// clang-format off
constexpr Published kPublished[] = {
    {"ln_fwd",             { 90,  88,  86,  43,  93,  71,  73,  77,  81,  38,  26},
                           { 95,  96,  99,  91,   0,  91,  89,  81,   0,  73,  48}},
    {"ln_fwd_fp8",         { 88,  76,  66,  27,  69,  55,  54,  51,  57,  24,  23},
                           {  0,  89,  85,  82,  85,  82,  83,  63,   0,  27,  33}},
    {"ln_fwd_fp8_t",       { 72,  66,  60,  30,  62,  53,  52,  50,  49,  23,  23},
                           {  0,  73,  70,  69,  70,  69,  73,  58,   0,  25,  29}},
    {"ln_fwd_block_t",     { 43,  44,  42,  28,  44,  39,  39,  40,  42,   0,   0},
                           { 44,   0,   0,  45,  45,  45,  45,  41,  43,   0,   0}},
    {"rms_fwd_fp8_t",      { 73,  71,  69,  32,  69,  27,  29,  56,  54,  25,  24},
                           {  0,   0,  71,  76,  72,  72,  73,  62,   0,  29,  30}},
    {"ln_bwd",             { 90,  86,  81,  37,  59,  61,  58,  42,  52,  29,  23},
                           {  0,  91,  91,  73,  77,  81,  88,   0,   0,  46,  39}},
    {"ln_bwd_add",         {  0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0},
                           {  0,   0,  86,   0,   0,   0,   0,   0,   0,   0,   0}},
    {"rms_bwd_add",        { 95,  95,  94,  49,  75,  53,  54,  50,  66,  41,  35},
                           {  0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0}},
    {"transpose_fp8",      { 85,  92,  90,  95,  96,  96,  96,  92,  67,  41,  35},
                           {  0,   0,  95,   0,   0,   0,   0,   0,   0,   0,   0}},
    {"transpose_bf16",     {100,  99, 100,  99,  99,  98,  99,  99,  96,  72,  62},
                           {  0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0}},
    {"cast_t",             { 86,  91,  92,  90,  92,  91,  93,  94,  57,  50,  51},
                           {  0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0}},
    {"cast_t_block",       { 81,  83,  82,  84,  84,  83,  85,  83,  67,   0,   0},
                           {  0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0}},
    {"cast_t_dbias",       { 71,  80,  84,  87,  89,  89,  90,  33,  64,  50,   0},
                           {  0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0}},
    {"fp8_t_dbias",        { 63,  62,  66,  72,  76,  79,  77,  18,  35,  46,   0},
                           {  0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0}},
    {"cast_t_dbias_dgelu", { 59,  73,  79,  82,  84,  84,  86,  25,  67,  55,   0},
                           {  0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0}},
    {"cast_t_dbias_dsilu", { 57,  70,  76,  77,  80,  79,  81,  25,  59,  57,   0},
                           {  0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0}},
    {"dgeglu_cast_t",      { 86,  87,  86,  85,  86,  85,  85,  87,  72,  54,   0},
                           {  0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0}},
    {"dswiglu_cast_t",     { 71,  72,  72,  71,  72,  71,  72,  72,  66,  54,   0},
                           {  0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0}},
    {"multi_cast_t",       { 33,  39,  33,  37,  38,  37,  38,  30,  19,  38,  30},
                           {  0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0}},
};
// clang-format on

struct Target {
  Group group;
  ShapeClass shapes;
  double each;
  double each_hard;  // For the cases of `is_hard`.
  double mean;       // 0 for none.
};

constexpr Target kTargets[] = {
    {.group = Group::Core, .shapes = ShapeClass::Regular, .each = 0.88, .each_hard = 0.80, .mean = 0.92},
    {.group = Group::Core,
     .shapes = ShapeClass::SmallOrRagged,
     .each = 0.60,
     .each_hard = 0.60,
     .mean = 0.78},
    {.group = Group::Core, .shapes = ShapeClass::Odd, .each = 0.50, .each_hard = 0.50, .mean = 0.65},
    {.group = Group::Recipe, .shapes = ShapeClass::Regular, .each = 0.85, .each_hard = 0.80, .mean = 0},
};

// No width may open a cliff for these.
constexpr std::array<std::string_view, 3> kWidthCases{"ln_fwd_fp8_t", "ln_bwd", "cast_t_dbias_dgelu"};
constexpr double kWidthFloor = 0.75;

// For the model cases, at their own shapes.
constexpr double kModelFloor = 0.85;
constexpr double kModelMean = 0.92;

constexpr double kPeerMargin = 0.02;

// How far the other formats may fall short of the targets for BF16 and E4M3.
double allowance(Formats formats) {
  if (formats.input == DType::F32) return 0.04;
  return formats == Formats{} ? 0 : 0.03;
}

// A transposed norm output needs each row twice, and an FP8 column sum has the fewest bytes to hide behind.
bool is_hard(const Case& c) {
  return (c.op == Op::NormForward && c.columnwise) || (c.op == Op::Transpose && c.dbias);
}

bool is_model_cell(const Result& result) {
  return group_of(*result.test) == Group::Model &&
         std::ranges::count(model_shapes(*result.test), result.shape) > 0;
}

// 0 for none.
double floor_of(const Result& result, bool width_sweep) {
  const Case& c = *result.test;
  if (width_sweep) {
    return std::find(kWidthCases.begin(), kWidthCases.end(), c.name) != kWidthCases.end() ? kWidthFloor : 0;
  }
  if (is_model_cell(result)) return kModelFloor;
  for (const Target& target : kTargets) {
    if (target.group == group_of(c) && target.shapes == class_of(result.shape)) {
      return is_hard(c) ? target.each_hard : target.each;
    }
  }
  return 0;
}

// Published, or measured in this run; 0 for none.
double best_peer_score(const Run& run, const Result& own) {
  double best = published_scores(*own.test, own.shape, run.formats).best;
  for (const Result& other : run.results) {
    if (other.peer && other.passed() && other.test == own.test && other.shape == own.shape) {
      best = std::max(best, other.score());
    }
  }
  return best;
}

void judge(Verdict& verdict, const std::string& what, double score, double least, std::string_view why) {
  if (least <= 0) return;
  ++verdict.targets;
  if (score < least)
    verdict.misses.push_back(fmt::format("{}: {:.3f} < {:.2f} ({})", what, score, least, why));
}

}  // namespace

PublishedScores published_scores(const Case& c, Shape shape, Formats formats) {
  const std::size_t k = index_of(shape);
  if (k == kShapes.size() || formats != Formats{}) return {};
  for (const Published& row : kPublished) {
    if (row.name != c.name) continue;
    return {row.transformer_engine[k] / 100.0,
            std::max(row.transformer_engine[k], row.best_other[k]) / 100.0};
  }
  return {};
}

Verdict check_targets(const Run& run) {
  Verdict verdict;
  const double relief = allowance(run.formats);
  for (const Result& result : run.results) {
    if (result.peer || !result.passed()) continue;
    const std::string cell = fmt::format("{} {}", result.test->name, name_of(result.shape));
    judge(verdict, cell, result.score(), floor_of(result, run.width_sweep) - relief, "target");
    judge(verdict, cell, result.score(), best_peer_score(run, result) - kPeerMargin, "peer");
  }
  for (const Target& target : kTargets) {
    const Mean mean = mean_score(run, [&](const Result& result) {
      return !result.peer && group_of(*result.test) == target.group &&
             class_of(result.shape) == target.shapes;
    });
    // The mean of a selection says nothing about the mean of all.
    const auto shapes = std::count_if(kShapes.begin(), kShapes.end(),
                                      [&](Shape shape) { return class_of(shape) == target.shapes; });
    if (mean.cells != cases_of(target.group).size() * static_cast<std::size_t>(shapes)) continue;
    judge(verdict, fmt::format("{} cases, {} shapes", name_of(target.group), name_of(target.shapes)),
          mean.score, target.mean - relief, "target for the mean");
  }
  std::size_t model_cells = 0;
  for (const Case& c : cases_of(Group::Model)) model_cells += model_shapes(c).size();
  if (const Mean mean = mean_score(run, is_model_cell); mean.cells == model_cells) {
    judge(verdict, "model cases", mean.score, kModelMean - relief, "target for the mean");
  }
  return verdict;
}

}  // namespace fuse8::cli
