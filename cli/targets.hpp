// The scores that `fuse8 bench --check` demands, and those that peers are known to reach.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "cli/result.hpp"

namespace fuse8::cli {

// On an H100; 0 where there is none.
struct PublishedScores {
  double transformer_engine = 0;
  double best = 0;
};

PublishedScores published_scores(const Case& c, Shape shape, Formats formats);

struct Verdict {
  std::size_t targets = 0;  // How many applied to the run.
  std::vector<std::string> misses;
};

Verdict check_targets(const Run& run);

}  // namespace fuse8::cli
