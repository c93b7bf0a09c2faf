// The low-rank adapters of a linear step, as one: the As lie one below the other, and the Bs along a
// diagonal. A projected one has zeros for its A, and its columns of x A^T are given.
//
// It saves those two matrices and x A^T, and x itself only if the step before cannot replay that.
#pragma once

#include "chain/operand.hpp"
#include "chain/value.hpp"

namespace fuse8::chain {

class Adapters {
 public:
  // It declares each A and B.
  Adapters(const step::Linear& step, Planner& planner);

  [[nodiscard]] bool read_input() const { return has_a_; }
  // The step's input in the chain's dtype, where backward will look for it.
  [[nodiscard]] Matrix input(Pass& pass, ValuePtr value) const;

  // These give the adapters' term plus `addend`, for the FP8 GEMM to add. It lies in `out` if that suits.
  [[nodiscard]] Matrix forward(Pass& pass, const Matrix& x, const ConstView& addend, const Matrix& out) const;
  // With no `out` it only writes the gradients of the adapters' own inputs.
  Matrix backward(Pass& pass, const Matrix& grad, const ConstView& addend, const Matrix* out) const;

 private:
  struct One {
    std::size_t a;  // B is the next input.
    std::int64_t first_output, outputs, first_rank, rank;
    float scale;
    bool projected;
  };
  struct Joint {
    Matrix a, b, hidden;
  };

  [[nodiscard]] bool have_grads() const { return a_has_grad_ || b_has_grad_ || hidden_has_grad_; }
  [[nodiscard]] Joint joint(Pass& pass) const;
  void differentiate_a(Pass& pass, const Matrix& dhidden) const;
  void differentiate_b(Pass& pass, const Matrix& dy, const Matrix& hidden) const;

  Boundary input_;
  std::vector<One> each_;
  std::int64_t outputs_ = 0;
  std::int64_t rank_ = 0;  // Of them all, padded.
  bool has_a_ = false;
  bool a_has_grad_ = false;
  bool b_has_grad_ = false;
  bool hidden_has_grad_ = false;
  const Replayable* replayable_ = nullptr;
  std::optional<Kept> kept_input_, kept_hidden_;
  std::optional<Saved> saved_;
};

}  // namespace fuse8::chain
