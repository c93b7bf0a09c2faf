// What a quantization config or a noop tensor asks of a call.
#pragma once

#include "fuse8/output.hpp"
#include "nvte/library.hpp"

namespace fuse8::nvte {

struct Settings {
  const float* noop = nullptr;
  ScaleRule rule{};
  bool mxfp8_2d = false;
  bool stochastic_rounding = false;
};

// A null config gives the defaults.
Settings read_settings(Config config);

// Refuses a null handle.
const float* noop_flag(const Handle& noop);

}  // namespace fuse8::nvte
