#include "chain/value.hpp"

#include "core/sources.hpp"
#include "core/workspace.hpp"

namespace fuse8::chain {
namespace {

class SourceValue final : public Castable {
 public:
  SourceValue(const Source& source, Matrix first, Matrix second)
      : Castable(extent_of(source).rows, extent_of(source).cols),
        source_(source),
        first_(std::move(first)),
        second_(std::move(second)) {}

  void emit(Pass& pass, const Output& out, const Emission& emission) override {
    emit_source(pass, source_, out, emission);
  }

  [[nodiscard]] const Matrix* place() const override {
    return std::holds_alternative<Values>(source_) ? &first_ : nullptr;
  }

 private:
  Source source_;
  Matrix first_;
  Matrix second_;
};

class Deferred final : public Value {
 public:
  Deferred(std::int64_t row_count, std::int64_t col_count, std::function<void(Pass&, const Matrix&)> work)
      : Value(row_count, col_count), work_(std::move(work)) {}
  void store(Pass& pass, const Matrix& out) override { work_(pass, out); }

 private:
  std::function<void(Pass&, const Matrix&)> work_;
};

}  // namespace

void emit_source(Pass& pass, const Source& source, const Output& out, const Emission& emission) {
  const auto [rows, cols] = extent_of(source);
  if (cols == 0) return;
  pass.launch(
      [&](const Context& context) {
        pass.engine().quantize(source, out, emission.dbias, context, emission.doubt());
      },
      emission.dbias.out.present() ? dbias_workspace_bytes(rows, cols) : 0, emission.noop);
}

ValuePtr value_of(const Source& source, Matrix first, Matrix second) {
  return std::make_unique<SourceValue>(source, std::move(first), std::move(second));
}

ValuePtr value_of(Matrix matrix) {
  const Values values{matrix.view};
  return value_of(values, std::move(matrix));
}

ValuePtr deferred(std::int64_t rows, std::int64_t cols, std::function<void(Pass&, const Matrix&)> store) {
  return std::make_unique<Deferred>(rows, cols, std::move(store));
}

ValuePtr sum_of(Pass& pass, ValuePtr value, const Matrix& addend, DType dtype) {
  if (value->absorb(addend)) return value;
  if (ValuePtr sum = value->plus(addend)) return sum;
  const Matrix stored =
      value->place() != nullptr ? *value->place() : in_memory(pass, std::move(value), dtype);
  return deferred(addend.view.rows, addend.view.cols, [stored, addend](Pass& later, const Matrix& out) {
    later.add({stored.view, addend.view}, out.view);
  });
}

Matrix in_memory(Pass& pass, ValuePtr value, DType dtype) {
  if (value->place() != nullptr && value->place()->view.dtype == dtype) return *value->place();
  Matrix out = pass.matrix(value->rows, value->cols, dtype);
  value->store(pass, out);
  value.reset();  // A parameter would otherwise live to the end of the caller's statement.
  return out;
}

Matrix in_memory(Pass& pass, ValuePtr value, const Boundary& boundary, const std::optional<Kept>& kept) {
  if (!kept || !kept->saved) return in_memory(pass, std::move(value), boundary.dtype);
  Matrix out = pass.matrix(*kept);
  value->store(pass, out);
  value.reset();
  return out;
}

std::unique_ptr<Castable> castable(Pass& pass, ValuePtr value, DType dtype) {
  if (dynamic_cast<Castable*>(value.get()) == nullptr)
    value = value_of(in_memory(pass, std::move(value), dtype));
  return std::unique_ptr<Castable>(static_cast<Castable*>(value.release()));
}

}  // namespace fuse8::chain
