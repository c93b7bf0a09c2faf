// Casts a value into a GEMM's operands as its quantizer says, with a scale that always suits it.
#pragma once

#include "chain/operand.hpp"
#include "chain/value.hpp"

namespace fuse8::chain {

// How a cast comes by one scale for the tensor. Block formats need none of this.
struct ScaleSearch {
  numerics::TensorScale* scale;  // Where the cast works.
  numerics::GuessRule rule;
  const float* guess = nullptr;
  const numerics::TensorScale* earlier = nullptr;
  float* remember = nullptr;
  float* record = nullptr;

  // For a tensor that no earlier pass has cast.
  static ScaleSearch first(const Quantizer& quantizer, const LinearState& state, Role role,
                           numerics::TensorScale* scale);
  // For one that forward has: with that scale again, unless the tensor has changed since.
  static ScaleSearch again(const Quantizer& quantizer, const LinearState& state, Role role,
                           numerics::TensorScale* scale, const numerics::TensorScale* earlier);

  [[nodiscard]] numerics::Opening opening() const { return {scale, rule, guess, earlier, record}; }
};

// Either operand may be left out. `columnwise` stands for the transposed matrix.
void cast(Pass& pass, Castable& value, const ScaleSearch& search, const Operand& rowwise,
          const Operand& columnwise, const Emission& emission = {});

// Throws unless GEMMs exist for the recipe's formats, on some GPU.
void check_recipe(const Planner& planner, const Recipe& recipe);

}  // namespace fuse8::chain
