#include "cli/targets.hpp"

#include <fmt/core.h>

#include <algorithm>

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
    {"ln_fwd",             {90, 88, 86, 43, 93, 71, 73, 77, 81, 38, 26}, {95, 96, 99, 91, 0, 91, 89, 81, 0, 73, 48}},
    {"ln_fwd_fp8",         {88, 76, 66, 27, 69, 55, 54, 51, 57, 24, 23}, {0, 89, 85, 82, 85, 82, 83, 63, 0, 27, 33}},
    {"ln_fwd_fp8_t",       {72, 66, 60, 30, 62, 53, 52, 50, 49, 23, 23}, {0, 73, 70, 69, 70, 69, 73, 58, 0, 25, 29}},
    {"ln_fwd_block_t",     {43, 44, 42, 28, 44, 39, 39, 40, 42}, {44, 0, 0, 45, 45, 45, 45, 41, 43}},
    {"rms_fwd_fp8_t",      {73, 71, 69, 32, 69, 27, 29, 56, 54, 25, 24}, {0, 0, 71, 76, 72, 72, 73, 62, 0, 29, 30}},
    {"ln_bwd",             {90, 86, 81, 37, 59, 61, 58, 42, 52, 29, 23}, {0, 91, 91, 73, 77, 81, 88, 0, 0, 46, 39}},
    {"ln_bwd_add",         {0}, {0, 0, 86}},
    {"rms_bwd_add",        {95, 95, 94, 49, 75, 53, 54, 50, 66, 41, 35}, {}},
    {"transpose_fp8",      {85, 92, 90, 95, 96, 96, 96, 92, 67, 41, 35}, {0, 0, 95}},
    {"transpose_bf16",     {100, 99, 100, 99, 99, 98, 99, 99, 96, 72, 62}, {}},
    {"cast_t",             {86, 91, 92, 90, 92, 91, 93, 94, 57, 50, 51}, {}},
    {"cast_t_block",       {81, 83, 82, 84, 84, 83, 85, 83, 67}, {}},
    {"cast_t_dbias",       {71, 80, 84, 87, 89, 89, 90, 33, 64, 50}, {}},
    {"fp8_t_dbias",        {63, 62, 66, 72, 76, 79, 77, 18, 35, 46}, {}},
    {"cast_t_dbias_dgelu", {59, 73, 79, 82, 84, 84, 86, 25, 67, 55}, {}},
    {"cast_t_dbias_dsilu", {57, 70, 76, 77, 80, 79, 81, 25, 59, 57}, {}},
    {"dgeglu_cast_t",      {86, 87, 86, 85, 86, 85, 85, 87, 72, 54}, {}},
    {"dswiglu_cast_t",     {71, 72, 72, 71, 72, 71, 72, 72, 66, 54}, {}},
    {"multi_cast_t",       {33, 39, 33, 37, 38, 37, 38, 30, 19, 38, 30}, {}},
};
// clang-format on

// A transposed norm output needs each row twice.
bool reads_twice(const Case& c) { return c.op == Op::NormForward && (c.columnwise || c.has_block_scales()); }
bool is_in(const Cell& cell, std::string_view group, std::string_view shapes) {
  return cell.test->group == group && cell.shape_class() == shapes;
}

struct Target {
  const char* name;
  double each;
  double mean;  // 0 for none.
  bool (*covers)(const Cell&);
};

// clang-format off
constexpr Target kTargets[] = {
    {"core cases, regular shapes", 0.88, 0.92, [](const Cell& c) { return is_in(c, "core", "regular"); }},
    {"core cases, small and ragged", 0.60, 0.78, [](const Cell& c) { return is_in(c, "core", "small+ragged"); }},
    {"recipe cases, regular shapes", 0.85, 0, [](const Cell& c) { return is_in(c, "recipe", "regular"); }},
    {"model cases", 0.85, 0.92, [](const Cell& c) {
       return !c.swept && c.test->group == "model" && std::ranges::count(parse_shapes({}, *c.test), c.shape) > 0; }},
    {"norm forward, rowwise, all widths", 0.85, 0.96, [](const Cell& c) {
       return c.swept && c.test->op == Op::NormForward && !reads_twice(*c.test); }},
    {"norm backward, all widths", 0.82, 0.92, [](const Cell& c) { return c.swept && c.test->op == Op::NormBackward; }},
    {"norm forward, transposed or block-scaled, all widths", 0.78, 0.86, [](const Cell& c) {
       return c.swept && reads_twice(*c.test); }},
    {"an activation's gradient, any width", 0.75, 0, [](const Cell& c) {
       return c.swept && c.test->name == "cast_t_dbias_dgelu"; }},
};
// clang-format on

constexpr double kPeerMargin = 0.02;

// An FP8 column sum has the fewest bytes to hide behind.
double floor_of(const Target& target, const Case& c) {
  return std::min(target.each, reads_twice(c) ? 0.78 : c.op == Op::Transpose && c.dbias ? 0.80 : 1);
}

}  // namespace

std::pair<double, double> published_scores(const Cell& cell, Formats formats) {
  const std::size_t k = std::ranges::find(kShapes, cell.shape) - kShapes.begin();
  const Published* row = std::ranges::find(kPublished, cell.test->name, &Published::name);
  if (k == kShapes.size() || row == std::end(kPublished) || formats != Formats{} || cell.swept) return {};
  return {row->transformer_engine[k] / 100.0,
          std::max(row->transformer_engine[k], row->best_other[k]) / 100.0};
}

std::vector<Cell> checked_cells(const std::vector<const Case*>& cases, Formats formats) {
  std::vector<Cell> cells;
  for (const Case* c : cases) {
    for (const Shape shape : parse_shapes({}, *c)) cells.push_back({c, shape});
    for (const int64_t width : parse_widths({"all"})) {
      if (c->is_norm()) cells.push_back({c, shape_of_width(*c, width, formats), true});
    }
  }
  return cells;
}

bool meets_targets(const Results& results, Formats formats) {
  std::size_t count = 0;
  std::vector<std::string> misses;
  const auto judge = [&](const std::string& what, double score, double least, const char* why) {
    count += least > 0 ? 1 : 0;
    if (score < least) misses.push_back(fmt::format("{}: {:.3f} < {:.2f} ({})", what, score, least, why));
  };
  // How far the other formats may fall short of the targets for BF16 and E4M3.
  const double relief = formats.input == DType::F32 ? 0.04 : formats == Formats{} ? 0 : 0.03;
  Results own = results;
  std::erase_if(own, [](const Result& result) { return result.peer || !result.passed(); });
  for (const Result& result : own) {
    if (result.shape_class() == "odd") continue;
    const std::string cell = fmt::format("{} {}", result.test->name, name_of(result.shape));
    for (const Target& target : kTargets) {
      if (target.covers(result))
        judge(cell, result.score(), floor_of(target, *result.test) - relief, "target");
    }
    double best = published_scores(result, formats).second;
    for (const Result& other : results) {
      if (other.peer && other.passed() && static_cast<const Cell&>(other) == result)
        best = std::max(best, other.score());
    }
    judge(cell, result.score(), best - kPeerMargin, "peer");
  }
  const std::vector<Cell> all = checked_cells(select_cases({"*"}), formats);
  for (const Target& target : kTargets) {
    Results covered = own;
    std::erase_if(covered, [&](const Cell& cell) {
      return !target.covers(cell) || std::ranges::count(all, cell) == 0;
    });
    // The mean of a selection says nothing about the mean of all.
    if (target.mean > 0 && std::ssize(covered) == std::ranges::count_if(all, target.covers))
      judge(target.name, geometric_mean(covered), target.mean - relief, "target for the mean");
  }
  if (count == 0) throw std::runtime_error("--check: none of these cases and shapes has a target");
  fmt::print("\nmissed {} of {} targets\n", misses.size(), count);
  for (const std::string& miss : misses) fmt::print("  {}\n", miss);
  return misses.empty();
}

}  // namespace fuse8::cli
