// What `fuse8 bench --sweep`, the tests and the Python extension reach beside the public API.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fuse8/export.hpp"
#include "fuse8/view.hpp"

namespace fuse8::detail {

FUSE8_API std::vector<std::string> knob_names();

// Overrides one launch choice. A negative value restores the table's own. An unknown name throws. No call may
// be in progress.
FUSE8_API void set_knob(std::string_view name, int value);

// Gets the mangled name of each CUDA kernel that is launched, until it is null. No call may be in progress.
FUSE8_API void observe_launches(void (*observer)(const char* kernel));

// Static memory of that device, for guesses. No allocator knows of it, and it outlives every captured graph.
FUSE8_API std::span<float> spare_floats(Device device);

}  // namespace fuse8::detail
