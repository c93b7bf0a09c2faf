#include "cli/summary.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <utility>

namespace fuse8::cli {
namespace {

// The distinct keys of the results, in their order.
template <class Key, class KeyOf>
std::vector<Key> distinct(const Run& run, const KeyOf& key_of) {
  std::vector<Key> keys;
  for (const Result& result : run.results) {
    Key key = key_of(result);
    if (std::find(keys.begin(), keys.end(), key) == keys.end()) keys.push_back(std::move(key));
  }
  return keys;
}

std::vector<std::string> variants_of(const Run& run) {
  return distinct<std::string>(run, [](const Result& result) { return result.variant(); });
}

// The results of one case and variant.
using Series = std::vector<const Result*>;

std::vector<Series> series_of(const Run& run) {
  std::vector<Series> all;
  for (const Result& result : run.results) {
    const auto known = std::find_if(all.begin(), all.end(), [&](const Series& series) {
      return series.front()->test == result.test && series.front()->variant() == result.variant();
    });
    (known == all.end() ? all.emplace_back() : *known).push_back(&result);
  }
  return all;
}

// Starts a table whose rows are labelled by a subject and, if the run has several, a variant.
Table labelled_table(const Run& run, const std::string& subject) {
  Table table;
  table.header = {subject};
  if (variants_of(run).size() > 1) table.header.emplace_back("variant");
  table.label_columns = table.header.size();
  return table;
}

Row& add_row(Table& table, std::string_view subject, const std::string& variant) {
  Row& row = table.rows.emplace_back();
  row.emplace_back(subject);
  if (table.label_columns > 1) row.push_back(variant);
  return row;
}

std::string mark_of(const Result& result) { return result.status == Status::Failed ? "FAIL" : "-"; }

std::string microseconds(double seconds) { return fmt::format("{:.1f}", seconds * 1e6); }

std::string text_of(Mean mean) { return mean.cells == 0 ? "-" : fmt::format("{:.3f}", mean.score); }

}  // namespace

Mean mean_score(const Run& run, const std::function<bool(const Result&)>& chosen) {
  Mean mean;
  double logs = 0;
  for (const Result& result : run.results) {
    if (!result.passed() || !chosen(result)) continue;
    logs += std::log(result.score());
    ++mean.cells;
  }
  if (mean.cells != 0) mean.score = std::exp(logs / static_cast<double>(mean.cells));
  return mean;
}

Table cell_table(const Run& run, bool latency) {
  Table table = labelled_table(run, latency ? "time (us)" : "score");
  const auto shapes = distinct<Shape>(run, [](const Result& result) { return result.shape; });
  for (const Shape shape : shapes) table.header.push_back(fmt::format("{}\nx{}", shape.rows, shape.cols));
  for (const Series& series : series_of(run)) {
    Row& row = add_row(table, series.front()->test->name, series.front()->variant());
    // Every series has the shapes in the same order, but a run that was cut short lacks the last ones.
    for (const Result* result : series) {
      if (!result->passed()) {
        row.push_back(mark_of(*result));
      } else {
        row.push_back(latency ? microseconds(result->seconds) : fmt::format("{:.2f}", result->score()));
      }
    }
  }
  return table;
}

Table mean_table(const Run& run) {
  Table table = labelled_table(run, "geometric mean");
  const auto classes = distinct<ShapeClass>(run, [](const Result& result) { return class_of(result.shape); });
  for (const ShapeClass shapes : classes) table.header.emplace_back(name_of(shapes));
  table.header.emplace_back("cells");
  for (const Group group :
       distinct<Group>(run, [](const Result& result) { return group_of(*result.test); })) {
    for (const std::string& variant : variants_of(run)) {
      Row& row = add_row(table, name_of(group), variant);
      std::size_t cells = 0;
      for (const ShapeClass shapes : classes) {
        const Mean mean = mean_score(run, [&](const Result& result) {
          return result.variant() == variant && group_of(*result.test) == group &&
                 class_of(result.shape) == shapes;
        });
        row.push_back(text_of(mean));
        cells += mean.cells;
      }
      row.push_back(std::to_string(cells));
    }
  }
  return table;
}

Table width_table(const Run& run) {
  Table table = labelled_table(run, "score");
  for (const char* title : {"widths", "min", "at width", "geomean"}) table.header.emplace_back(title);
  for (const Series& series : series_of(run)) {
    const Result& first = *series.front();
    const Result* worst = nullptr;
    for (const Result* result : series) {
      if (result->passed() && (worst == nullptr || result->score() < worst->score())) worst = result;
    }
    const Mean mean = mean_score(run, [&](const Result& result) {
      return result.test == first.test && result.variant() == first.variant();
    });
    Row& row = add_row(table, first.test->name, first.variant());
    row.push_back(fmt::format("{}/{}", mean.cells, series.size()));
    row.push_back(worst == nullptr ? mark_of(first) : fmt::format("{:.3f}", worst->score()));
    row.push_back(worst == nullptr ? "-" : std::to_string(worst->shape.cols));
    row.push_back(text_of(mean));
  }
  return table;
}

Table host_table(const Run& run) {
  Table table = labelled_table(run, "host time");
  for (const char* title :
       {"shape", "launches", "call\n (us)", "bare\n (us)", "above\n (us)", "first call\n (ms)"}) {
    table.header.emplace_back(title);
  }
  for (const Result& result : run.results) {
    Row& row = add_row(table, result.test->name, result.variant());
    row.push_back(name_of(result.shape));
    if (!result.passed()) {
      row.push_back(mark_of(result));
      continue;
    }
    row.push_back(std::to_string(result.launches));
    row.push_back(microseconds(result.host_seconds));
    row.push_back(microseconds(result.bare_launch_seconds));
    row.push_back(microseconds(result.host_seconds - result.bare_launch_seconds));
    row.push_back(fmt::format("{:.2f}", result.first_call_seconds * 1e3));
  }
  return table;
}

std::string describe(const Run& run) {
  return fmt::format("{}, {} {}; {} in, {} out", run.machine.name, run.machine.processors,
                     run.machine.device.is_cuda() ? "SMs" : "threads", name_of(run.formats.input),
                     name_of(run.formats.fp8));
}

// One line for each case and variant, since one fault tends to spoil every shape.
std::size_t print_failures(const Run& run) {
  std::size_t total = 0;
  for (Series& series : series_of(run)) {
    std::erase_if(series, [](const Result* result) { return result->status != Status::Failed; });
    if (series.empty()) continue;
    const Result& first = *series.front();
    fmt::print(stderr, "FAIL {} {} ({}): {}{}\n", first.test->name, name_of(first.shape), first.variant(),
               first.message,
               series.size() > 1 ? fmt::format(" [and {} more shapes]", series.size() - 1) : "");
    total += series.size();
  }
  return total;
}

}  // namespace fuse8::cli
