// From Python's description of a chain to the C++ API's.
#pragma once

#include "call.hpp"

namespace fuse8::python {

std::vector<Step> to_steps(Arg steps);
Recipe to_recipe(Arg recipe);

}  // namespace fuse8::python
