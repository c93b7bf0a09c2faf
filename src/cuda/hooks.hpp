// What plan/inspect.hpp can set.
#pragma once

#include "cuda/policy/card.hpp"

namespace fuse8::cuda {

inline Knobs knob_overrides;
inline void (*launch_observer)(const char* kernel) = nullptr;

}  // namespace fuse8::cuda
