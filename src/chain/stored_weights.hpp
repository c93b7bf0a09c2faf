// Weights that come in FP8 already, in 128 x 128 blocks. GEMMs read their own bytes and scales.
#pragma once

#include <span>

#include "chain/operand.hpp"

namespace fuse8::chain {

void check_stored(const Planner& planner, const Format& format);
// Declares the inverse scales of that input, which may be a stack.
std::size_t add_stored_scales(Planner& planner, const std::string& name, std::size_t weight, int experts = 1);

class StoredWeights {
 public:
  StoredWeights(std::span<const ConstView> parts, std::span<const ConstView> scales, const Format& format)
      : parts_(parts), scales_(scales), format_(format) {}

  // One of them. It is copied only if it needs padding.
  [[nodiscard]] Operand part(Pass& pass, std::size_t k) const;
  // The operand that stands for the transpose of them all, one below the other.
  [[nodiscard]] Operand transposed(Pass& pass) const;

 private:
  [[nodiscard]] Operand cast_across_seams(Pass& pass, std::int64_t rows) const;

  std::span<const ConstView> parts_;
  std::span<const ConstView> scales_;
  Format format_;
};

// A stack of them, one for each expert, as the operand of a grouped GEMM.
Operand stored_stack(Pass& pass, const ConstView& x, const ConstView& scales, const Format& format,
                     int experts, bool transposed);

}  // namespace fuse8::chain
