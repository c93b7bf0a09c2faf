// The calls of rotary embedding on random data, and their checks.
#pragma once

#include "fuse8/fuse8.hpp"
#include "harness/draws.hpp"
#include "harness/sources.hpp"
#include "support/rotary_reference.hpp"

namespace fuse8::test {

struct RotarySpec {
  step::Rotate step{.heads = {32, 4, 2, 2}, .width = 32};
  Index rows = 24;
  Index positions = 12;
  DType dtype = DType::BF16;
  DType tables = DType::BF16;
  DType gammas = DType::BF16;
};

step::Rotate draw_rotate(Dice& dice);
std::string describe(const RotarySpec& spec);

class TestRotary {
 public:
  TestRotary(Arena& arena, const RotarySpec& spec);

  // Each makes its outputs, and gives a launch and then the check of its results.
  struct Call {
    Launch launch;
    std::function<void()> check;
  };
  [[nodiscard]] Call forward() const;
  [[nodiscard]] Call in_place() const;
  [[nodiscard]] Call norm_backward() const;
  // It leaves out the norm.
  [[nodiscard]] TestSource gradient() const;

 private:
  [[nodiscard]] std::array<const Matrix*, 3> parts(bool are_inputs) const;

  Arena& arena_;
  RotarySpec spec_;
  const Matrix& x_;
  Rotation rotation_;
  QkNorm norm_;
  reference::Rotary reference_;
};

}  // namespace fuse8::test
