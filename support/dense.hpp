// The matrices of the FP64 references.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace fuse8::reference {

using Index = std::int64_t;

struct Dense {
  Index rows = 0;
  Index cols = 0;
  std::vector<double> values = std::vector<double>(rows * cols);

  double& at(Index i, Index j) { return values[i * cols + j]; }
  [[nodiscard]] double at(Index i, Index j) const { return values[i * cols + j]; }
};

inline Dense tabulate(Index rows, Index cols, const std::function<double(Index, Index)>& value) {
  Dense out{rows, cols};
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < cols; ++j) out.at(i, j) = value(i, j);
  }
  return out;
}

inline double sum(Index count, const std::function<double(Index)>& term) {
  double total = 0;
  for (Index k = 0; k < count; ++k) total += term(k);
  return total;
}

}  // namespace fuse8::reference
