#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace fuse8::cli {

using Row = std::vector<std::string>;

struct Table {
  Row header;                     // A title may have one line break, which only plain text keeps.
  std::vector<Row> rows;          // A row may stop short.
  std::size_t label_columns = 1;  // These align to the left, the rest to the right.
};

std::string as_text(const Table& table);
std::string as_markdown(const Table& table);

}  // namespace fuse8::cli
