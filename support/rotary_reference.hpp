// Rotary embedding in FP64. It shares no code with the library.
#pragma once

#include <array>

#include "fuse8/step.hpp"
#include "support/dense.hpp"

namespace fuse8::reference {

using Qkv = std::array<Dense, 3>;

struct Rotary {
  struct Gradients {
    Dense x;
    std::array<Dense, 2> gammas;
  };

  [[nodiscard]] Qkv forward(const Dense& x) const;
  // Without a norm, only the extents of `x` count.
  [[nodiscard]] Gradients backward(const Dense& x, const Qkv& grads) const;

  step::Rotate step;
  Dense cos{};
  Dense sin{};
  std::array<Dense, 2> gammas{};
};

}  // namespace fuse8::reference
