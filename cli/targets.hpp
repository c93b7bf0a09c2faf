// The scores that `fuse8 bench --check` demands, and those that peers are known to reach.
#pragma once

#include "cli/report.hpp"

namespace fuse8::cli {

// TransformerEngine's and the best peer's, on an H100; 0 where there is none.
std::pair<double, double> published_scores(const Cell& cell, Formats formats);

// The cells that have targets: these cases at their usual shapes, and the norms among them at all widths.
std::vector<Cell> checked_cells(const std::vector<const Case*>& cases, Formats formats);

// Prints the misses, and returns whether there are none.
bool meets_targets(const Results& results, Formats formats);

}  // namespace fuse8::cli
