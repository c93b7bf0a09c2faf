// What one step hands to the next: a matrix that need not exist yet. It owns the memory that it reads.
#pragma once

#include <functional>

#include "chain/pass.hpp"

namespace fuse8::chain {

class Value {
 public:
  Value(std::int64_t row_count, std::int64_t col_count) : rows(row_count), cols(col_count) {}
  virtual ~Value() = default;

  // Computes it into memory, once.
  virtual void store(Pass& pass, const Matrix& out) = 0;
  // Where it is, if it is in memory already.
  [[nodiscard]] virtual const Matrix* place() const { return nullptr; }
  // Becomes the sum with `addend`, if its kernel can add that for nothing.
  virtual bool absorb(const Matrix& /*addend*/) { return false; }
  // Or gives that sum as a value of another kind; null if it cannot.
  [[nodiscard]] virtual ValuePtr plus(const Matrix& /*addend*/) const { return nullptr; }

  const std::int64_t rows;
  const std::int64_t cols;
};

struct Emission {
  ColumnSums dbias{};
  const float* noop = nullptr;
  numerics::GuessCheck check{};

  [[nodiscard]] Doubt doubt() const { return {noop != nullptr || check.scale != nullptr, check}; }
};

// A value that can go straight to FP8, as often as it is asked.
class Castable : public Value {
 public:
  using Value::Value;
  virtual void emit(Pass& pass, const Output& out, const Emission& emission) = 0;
  void store(Pass& pass, const Matrix& out) override { emit(pass, {.rowwise = out.view}, {}); }
};

void emit_source(Pass& pass, const Source& source, const Output& out, const Emission& emission);

// The source's values. It reads from up to two matrices.
ValuePtr value_of(const Source& source, Matrix first = {}, Matrix second = {});
ValuePtr value_of(Matrix matrix);
// A value that only `store` can compute.
ValuePtr deferred(std::int64_t rows, std::int64_t cols, std::function<void(Pass&, const Matrix&)> store);
ValuePtr sum_of(Pass& pass, ValuePtr value, const Matrix& addend, DType dtype);

// These compute the value, unless it is already so.
Matrix in_memory(Pass& pass, ValuePtr value, DType dtype);
std::unique_ptr<Castable> castable(Pass& pass, ValuePtr value, DType dtype);
// A step's input, in the place where backward will look for it, if there is one.
Matrix in_memory(Pass& pass, ValuePtr value, const Boundary& boundary, const std::optional<Kept>& kept);

}  // namespace fuse8::chain
