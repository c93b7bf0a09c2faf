#include "cli/table.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace fuse8::cli {

std::string as_text(const Table& table) {
  std::vector<Row> lines(2);
  for (const std::string& title : table.header) {
    const std::size_t line_break = title.find('\n');
    const bool broken = line_break != std::string::npos;
    lines[0].push_back(broken ? title.substr(0, line_break) : "");
    lines[1].push_back(broken ? title.substr(line_break + 1) : title);
  }
  lines.insert(lines.end(), table.rows.begin(), table.rows.end());

  std::vector<std::size_t> widths(table.header.size());
  for (const Row& line : lines) {
    for (std::size_t k = 0; k < line.size(); ++k) widths.at(k) = std::max(widths.at(k), line[k].size());
  }
  std::string text;
  for (const Row& line : lines) {
    std::string printed;
    for (std::size_t k = 0; k < line.size(); ++k) {
      printed += k < table.label_columns ? fmt::format("{:<{}}  ", line[k], widths[k])
                                         : fmt::format("{:>{}}  ", line[k], widths[k]);
    }
    printed.erase(printed.find_last_not_of(' ') + 1);
    if (!printed.empty()) text += fmt::format("{}\n", printed);
  }
  return text;
}

std::string as_markdown(const Table& table) {
  std::string text = "|";
  std::string rule = "|";
  for (std::size_t k = 0; k < table.header.size(); ++k) {
    std::string title = table.header[k];
    std::erase(title, '\n');
    text += fmt::format(" {} |", title);
    rule += k < table.label_columns ? "---|" : "---:|";
  }
  text += fmt::format("\n{}\n", rule);
  for (Row row : table.rows) {
    row.resize(table.header.size());
    text += fmt::format("| `{}` |", row.front());
    for (std::size_t k = 1; k < row.size(); ++k) text += fmt::format(" {} |", row[k]);
    text += '\n';
  }
  return text;
}

}  // namespace fuse8::cli
