#include "cli/json.hpp"

#include <fmt/core.h>

#include <array>
#include <string_view>

#include "cli/targets.hpp"
#include "fuse8/system.hpp"

namespace fuse8::cli {
namespace {

class Fields {
 public:
  void text(std::string_view key, std::string_view value) {
    std::string escaped;
    for (const char c : value) {
      const auto code = static_cast<unsigned char>(c);
      if (c == '"' || c == '\\') escaped += '\\';
      escaped += code < 0x20 ? fmt::format("\\u{:04x}", static_cast<unsigned>(code)) : std::string(1, c);
    }
    raw(key, fmt::format("\"{}\"", escaped));
  }
  template <class Integer>
  void integer(std::string_view key, Integer value) {
    raw(key, std::to_string(value));
  }
  void number(std::string_view key, double value) { raw(key, fmt::format("{:.6g}", value)); }
  void raw(std::string_view key, std::string_view value) {
    fields_ += fmt::format("{}\"{}\": {}", fields_.empty() ? "" : ", ", key, value);
  }

  [[nodiscard]] std::string object() const { return fmt::format("{{{}}}", fields_); }

 private:
  std::string fields_;
};

std::string cell_json(const Result& result, Formats formats) {
  constexpr std::array<std::string_view, 3> kStatus{"passed", "refused", "failed"};
  Fields cell;
  cell.text("case", result.test->name);
  cell.text("group", name_of(group_of(*result.test)));
  cell.integer("rows", result.shape.rows);
  cell.integer("cols", result.shape.cols);
  cell.text("provider", result.provider);
  if (!result.setting.empty()) cell.text("setting", result.setting);
  cell.text("status", kStatus.at(static_cast<std::size_t>(result.status)));
  if (!result.message.empty()) cell.text("message", result.message);
  cell.integer("bytes", result.bytes);
  if (result.seconds > 0) {
    cell.number("time_us", result.seconds * 1e6);
    cell.number("copy_us", result.copy_seconds * 1e6);
    cell.number("gb_per_s", result.gigabytes_per_second());
    cell.number("score", result.score());
  }
  if (result.host_seconds > 0) {
    cell.integer("launches", result.launches);
    cell.number("host_us", result.host_seconds * 1e6);
    cell.number("bare_launch_us", result.bare_launch_seconds * 1e6);
    cell.number("first_call_ms", result.first_call_seconds * 1e3);
  }
  const PublishedScores published = published_scores(*result.test, result.shape, formats);
  if (published.transformer_engine > 0)
    cell.number("h100_transformer_engine_score", published.transformer_engine);
  if (published.best > 0) cell.number("h100_best_peer_score", published.best);
  return cell.object();
}

}  // namespace

std::string as_json(const Run& run) {
  const SystemInfo system = system_info();
  Fields versions;
  versions.text("fuse8", system.version);
  versions.integer("cuda_runtime", run.machine.cuda_runtime);
  versions.integer("cuda_driver", run.machine.cuda_driver);
  versions.integer("cudnn", system.cudnn_version);

  std::string cells;
  for (const Result& result : run.results) {
    cells += fmt::format("{}\n  {}", cells.empty() ? "" : ",", cell_json(result, run.formats));
  }

  Fields top;
  top.text("device", run.machine.name);
  top.integer("processors", run.machine.processors);
  top.raw("versions", versions.object());
  top.text("input", name_of(run.formats.input));
  top.text("output", name_of(run.formats.fp8));
  top.raw("cells", fmt::format("[{}\n]", cells));
  return top.object() + '\n';
}

}  // namespace fuse8::cli
