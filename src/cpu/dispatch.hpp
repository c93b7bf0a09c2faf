// The choice of instruction set, made once for the process.
#pragma once

#include "cpu/kernels.hpp"

namespace fuse8::cpu {

const Kernels& choose_kernels();

inline const Kernels& kernels() {
  static const Kernels& chosen = choose_kernels();
  return chosen;
}

}  // namespace fuse8::cpu
