#pragma once

#include <string>

#include "cli/result.hpp"

namespace fuse8::cli {

// The machine, the versions and every result, one to a line. What was not measured is left out.
std::string as_json(const Run& run);

}  // namespace fuse8::cli
