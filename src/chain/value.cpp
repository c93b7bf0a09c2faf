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

class Sum final : public Value {
 public:
  Sum(Matrix a, Matrix b) : Value(a.view.rows, a.view.cols), a_(std::move(a)), b_(std::move(b)) {}
  void store(Pass& pass, const Matrix& out) override { pass.add({a_.view, b_.view}, out.view); }

 private:
  Matrix a_;
  Matrix b_;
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

ValuePtr sum_of(Pass& pass, ValuePtr value, Matrix addend, DType dtype) {
  if (value->absorb(addend)) return value;
  Matrix stored = value->place() != nullptr ? *value->place() : in_memory(pass, std::move(value), dtype);
  return std::make_unique<Sum>(std::move(stored), std::move(addend));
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
