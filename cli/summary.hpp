// A run as tables.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "cli/result.hpp"
#include "cli/table.hpp"

namespace fuse8::cli {

struct Mean {
  double score = 0;
  std::size_t cells = 0;
};

// The geometric mean over the chosen results that passed.
Mean mean_score(const Run& run, const std::function<bool(const Result&)>& chosen);

// A row for each case and variant, and a column for each shape. It holds scores, or else microseconds.
Table cell_table(const Run& run, bool latency);
// A row for each group and variant, and a column for each class of shapes.
Table mean_table(const Run& run);
// For each case and variant of a width sweep, its worst width and its mean.
Table width_table(const Run& run);
Table host_table(const Run& run);

// The device and the formats, in a line.
std::string describe(const Run& run);

// Prints why results failed, and returns how many did.
std::size_t print_failures(const Run& run);

}  // namespace fuse8::cli
