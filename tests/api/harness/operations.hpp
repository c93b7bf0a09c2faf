// Lists of calls, for the tests of what every operation promises.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/norms.hpp"

namespace fuse8::test {

struct Operation {
  std::string function;  // In the public API.
  std::string name;
  std::function<Launch(Arena&)> prepare;
};

// One call for each CUDA kernel that takes a matrix. The rows must be a multiple of 16.
std::vector<Operation> main_operations(Shape shape);

// Those at a small size, and norm backward's forms for wider rows.
std::vector<Operation> kernel_families();

// Those, and every other function, source, family of scalings and row geometry.
std::vector<Operation> every_operation();

}  // namespace fuse8::test
