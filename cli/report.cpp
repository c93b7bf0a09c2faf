#include "cli/report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/targets.hpp"
#include "fuse8/system.hpp"

namespace fuse8::cli {
namespace {

using Key = std::function<std::string(const Result&)>;

// The results that share a key, in the order of their first.
std::vector<Results> split(const Results& results, const Key& key) {
  std::vector<Results> groups;
  std::map<std::string, std::size_t> places;
  for (const Result& result : results) {
    const auto [place, is_new] = places.try_emplace(key(result), groups.size());
    (is_new ? groups.emplace_back() : groups[place->second]).push_back(result);
  }
  return groups;
}

std::string series_of(const Result& r) { return fmt::format("{} {}", r.test->name, r.variant()); }
std::string mark_of(const Result& r) { return r.status == Status::Failed ? "FAIL" : "-"; }
std::string microseconds(double seconds) { return fmt::format("{:.1f}", seconds * 1e6); }
std::string mean_of(const Results& results) {
  return std::isnan(geometric_mean(results)) ? "-" : fmt::format("{:.3f}", geometric_mean(results));
}

// A row for each subject and variant. `cells` gives its titles and texts, and each title becomes a column.
using Cells = std::vector<std::pair<std::string, std::string>>;
Table tabulate(const char* corner, const Results& results, const Key& subject,
               const std::function<Cells(const Results&)>& cells) {
  const bool one_variant = split(results, &Result::variant).size() == 1;
  Table table{one_variant ? Row{corner} : Row{corner, "variant"}};
  for (const Results& group :
       split(results, [&](const Result& r) { return subject(r) + ' ' + r.variant(); })) {
    table.push_back(one_variant ? Row{subject(group[0])} : Row{subject(group[0]), group[0].variant()});
    for (const auto& [title, text] : cells(group)) {
      const std::size_t column = std::ranges::find(table[0], title) - table[0].begin();
      if (column == table[0].size()) table[0].push_back(title);
      table.back().resize(table[0].size());
      table.back()[column] = text;
    }
  }
  return table;
}

Cells host_times(const Results& one) {
  const Result& r = one[0];
  if (!r.passed()) return {{"launches", mark_of(r)}};
  return {{"launches", std::to_string(r.launches)},
          {"call\n (us)", microseconds(r.host_seconds)},
          {"bare\n (us)", microseconds(r.bare_launch_seconds)},
          {"above\n (us)", microseconds(r.host_seconds - r.bare_launch_seconds)},
          {"first call\n (ms)", fmt::format("{:.2f}", r.first_call_seconds * 1e3)}};
}

Cells worst_and_mean(const Results& series) {
  const Result& worst = *std::ranges::min_element(
      series, {}, [](const Result& r) { return r.passed() ? r.score() : HUGE_VAL; });
  return {{"widths", fmt::format("{}/{}", std::ranges::count_if(series, &Result::passed), series.size())},
          {"min", worst.passed() ? mean_of({worst}) : mark_of(worst)},
          {"at width", worst.passed() ? std::to_string(worst.shape.cols) : "-"},
          {"geomean", mean_of(series)}};
}

Cells means_by_class(const Results& group) {
  Cells cells;
  for (const Results& some : split(group, [](const Result& r) { return std::string(r.shape_class()); }))
    cells.emplace_back(some[0].shape_class(), mean_of(some));
  cells.emplace_back("cells", std::to_string(std::ranges::count_if(group, &Result::passed)));
  return cells;
}

nlohmann::ordered_json to_json(const Result& r, Formats formats) {
  constexpr std::array kStatus{"passed", "refused", "failed"};
  nlohmann::ordered_json cell{
      {"case", r.test->name},   {"group", r.test->group},
      {"rows", r.shape.rows},   {"cols", r.shape.cols},
      {"provider", r.provider}, {"status", kStatus.at(static_cast<std::size_t>(r.status))},
      {"bytes", r.bytes},       {"shapes", r.shape_class()}};
  // For the peers in bench/, which compute the same.
  if (const Case& c = *r.test; c.group == "core" && !r.swept) {
    constexpr std::array kOps{"norm_forward", "norm_backward",   "transpose", "cast",      "cast_many",
                              "activated",    "activation_grad", "gated",     "gated_grad"};
    cell["operation"] = {{"op", kOps.at(static_cast<std::size_t>(c.op))},
                         {"rms", c.norm == Norm::Rms},
                         {"silu", c.f == Activation::Silu},
                         {"block", c.has_block_scales()},
                         {"fp8", c.fp8},
                         {"columnwise", c.columnwise},
                         {"dbias", c.dbias},
                         {"add", c.add}};
  }
  if (r.swept) cell["swept"] = true;
  if (!r.setting.empty()) cell["setting"] = r.setting;
  if (!r.message.empty()) cell["message"] = r.message;
  if (r.seconds > 0)
    cell.update({{"time_us", r.seconds * 1e6},
                 {"copy_us", r.copy_seconds * 1e6},
                 {"gb_per_s", r.gigabytes_per_second()},
                 {"score", r.score()}});
  if (r.host_seconds > 0) {
    cell.update({{"launches", r.launches},
                 {"host_us", r.host_seconds * 1e6},
                 {"bare_launch_us", r.bare_launch_seconds * 1e6},
                 {"first_call_ms", r.first_call_seconds * 1e3}});
  }
  const auto [transformer_engine, best] = published_scores(r, formats);
  if (transformer_engine > 0) cell["h100_transformer_engine_score"] = transformer_engine;
  if (best > 0) cell["h100_best_peer_score"] = best;
  return cell;
}

}  // namespace

std::vector<Table> tables_of(const Results& results, bool latency, bool host) {
  if (host)
    return {tabulate(
        "host time", results,
        [](const Result& r) { return fmt::format("{} {}", r.test->name, name_of(r.shape)); }, host_times)};
  const Key name = [](const Result& r) { return std::string(r.test->name); };
  const auto by_shape = [&](const Results& series) {
    Cells cells;
    for (const Result& r : series) {
      cells.emplace_back(fmt::format("{}\nx{}", r.shape.rows, r.shape.cols),
                         !r.passed() ? mark_of(r)
                         : latency   ? microseconds(r.seconds)
                                     : fmt::format("{:.2f}", r.score()));
    }
    return cells;
  };
  std::vector<Table> tables;
  // Model cases have shapes of their own.
  for (const Results& part : split(results, [](const Result& r) {
         return r.swept ? "swept" : r.test->group == "model" ? "model" : "";
       })) {
    tables.push_back(part[0].swept ? tabulate("score", part, name, worst_and_mean)
                                   : tabulate(latency ? "time (us)" : "score", part, name, by_shape));
    if (!latency && !part[0].swept)
      tables.push_back(tabulate(
          "geometric mean", part, [](const Result& r) { return std::string(r.test->group); },
          means_by_class));
  }
  return tables;
}

std::string as_text(const Table& table) {
  Table lines{{}, {}};
  for (const std::string& title : table[0]) {
    const std::size_t second = title.find('\n') + 1;  // 0 if there is no break.
    lines[0].push_back(title.substr(0, second == 0 ? 0 : second - 1));
    lines[1].push_back(title.substr(second));
  }
  lines.insert(lines.end(), table.begin() + 1, table.end());
  std::vector<std::size_t> widths(table[0].size());
  for (const Row& line : lines) {
    for (std::size_t k = 0; k < line.size(); ++k) widths.at(k) = std::max(widths.at(k), line[k].size());
  }
  std::string text;
  for (const Row& line : lines) {
    std::string printed = fmt::format("{:<{}}", line[0], widths[0]);
    for (std::size_t k = 1; k < line.size(); ++k) printed += fmt::format("  {:>{}}", line[k], widths[k]);
    printed.erase(printed.find_last_not_of(' ') + 1);
    if (!printed.empty()) text += printed + '\n';
  }
  return text;
}

std::string as_markdown(const Table& table) {
  Table lines = table;
  for (std::string& title : lines[0]) std::erase(title, '\n');
  lines.insert(lines.begin() + 1, Row(table[0].size(), "---:"))->front() = "---";
  std::string text;
  for (const Row& line : lines) text += fmt::format("| {} |\n", fmt::join(line, " | "));
  return text;
}

std::string as_json(const Machine& machine, Formats formats, const Results& results) {
  const SystemInfo system = system_info();
  nlohmann::ordered_json run{{"device", machine.name},
                             {"processors", machine.processors},
                             {"input", name_of(formats.input)},
                             {"output", name_of(formats.fp8)}};
  run["versions"] = {{"fuse8", system.version},
                     {"cuda_runtime", machine.cuda_runtime},
                     {"cuda_driver", machine.cuda_driver},
                     {"cudnn", system.cudnn_version}};
  for (const Result& result : results) run["cells"].push_back(to_json(result, formats));
  return run.dump(1, ' ', false, nlohmann::ordered_json::error_handler_t::replace) + '\n';
}

std::string describe(const Machine& machine, Formats formats) {
  return fmt::format("{}, {} {}; {} in, {} out", machine.name, machine.processors,
                     machine.device.is_cuda() ? "SMs" : "threads", name_of(formats.input),
                     name_of(formats.fp8));
}

double geometric_mean(const Results& results) {
  double logs = 0;
  for (const Result& result : results) logs += result.passed() ? std::log(result.score()) : 0;
  return std::exp(logs / static_cast<double>(std::ranges::count_if(results, &Result::passed)));
}

// One line for each case and variant, since one fault tends to spoil every shape.
bool print_failures(const Results& results) {
  Results failed = results;
  std::erase_if(failed, [](const Result& result) { return result.status != Status::Failed; });
  for (const Results& series : split(failed, series_of)) {
    fmt::print(stderr, "FAIL {} at {}: {} [{} shapes in all]\n", series_of(series[0]),
               name_of(series[0].shape), series[0].message, series.size());
  }
  return !failed.empty();
}

}  // namespace fuse8::cli
