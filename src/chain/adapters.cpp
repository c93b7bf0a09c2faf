#include "chain/adapters.hpp"

#include <cmath>

namespace fuse8::chain {
namespace {

bool suits(const Pass& pass, const ConstView& x) {
  return x.dtype == pass.options().dtype && is_aligned(x) && x.row_stride >= x.cols;
}

Matrix as_operand(Pass& pass, const Matrix& x) {
  if (suits(pass, x.view)) return x;
  Matrix copy = pass.matrix(x.view.rows, x.view.cols, pass.options().dtype);
  pass.copy(x.view, copy.view);
  return copy;
}

// a b^T + addend, for any extents.
Matrix product(Pass& pass, const PlainOperand& a, const PlainOperand& b, const Matrix& out,
               const ConstView& addend = {}) {
  if (a.data.rows == 0 || a.data.cols == 0 || b.data.rows == 0 || b.data.cols == 0) {
    pass.add({addend}, out.view);
    return out;
  }
  const bool takes_addend = suits(pass, addend);
  multiply(pass, a, b, {.addend = takes_addend ? addend : ConstView{}}, out.view);
  if (addend.present() && !takes_addend) pass.add({out.view, addend}, out.view);
  return out;
}

Matrix place_for_term(Pass& pass, const Matrix& out) {
  return suits(pass, out.view) ? out : pass.matrix(out.view.rows, out.view.cols, pass.options().dtype);
}

}  // namespace

Adapters::Adapters(const step::Linear& step, Planner& planner) : input_(planner.value) {
  if (step.adapters.size() != step.outputs.size()) {
    planner.refuse("adapters has {} entries, but it needs none or one for each of the {} weights",
                   step.adapters.size(), step.outputs.size());
  }
  for (std::size_t k = 0; k < step.outputs.size(); outputs_ += step.outputs[k++]) {
    const auto [rank, scale, projected] = step.adapters[k];
    if (rank < 0 || !std::isfinite(scale)) {
      planner.refuse("adapter {} has rank {} and scale {}, but they must be 0 or more and finite", k, rank,
                     scale);
    }
    if (rank == 0) continue;
    const std::size_t a =
        projected ? planner.add_parameter(text("adapter {}'s x A^T", k), ChainTensor::kTokens, rank)
                  : planner.add_parameter(text("adapter {}'s A", k), rank, input_.cols);
    const std::size_t b = planner.add_parameter(text("adapter {}'s B", k), step.outputs[k], rank);
    has_a_ = has_a_ || !projected;
    a_has_grad_ = a_has_grad_ || (!projected && planner.has_grad(a));
    hidden_has_grad_ = hidden_has_grad_ || (projected && planner.has_grad(a));
    b_has_grad_ = b_has_grad_ || planner.has_grad(b);
    each_.push_back({a, outputs_, step.outputs[k], rank_, rank, scale * step.scale, projected});
    rank_ += rank;
  }
  rank_ = padded(rank_);
  const DType dtype = planner.plan.options.dtype;
  if (!input_.has_grad && !have_grads()) return;
  saved_ = planner.save_fixed((padded(input_.cols) + outputs_) * rank_ * size_of(dtype));
  if (b_has_grad_) kept_hidden_ = planner.keep({rank_, dtype, false, false});
  if (a_has_grad_ && planner.replayable != nullptr) {
    planner.replayable->keep_for_replay(planner);
    replayable_ = planner.replayable;
  } else if (a_has_grad_) {
    kept_input_ = planner.keep(input_);
  }
}

Matrix Adapters::input(Pass& pass, ValuePtr value) const {
  return as_operand(pass, in_memory(pass, std::move(value), input_, kept_input_));
}

Adapters::Joint Adapters::joint(Pass& pass) const {
  const DType dtype = pass.options().dtype;
  const std::int64_t stride = padded(input_.cols);
  const Block memory = saved_ ? nullptr : pass.take((stride + outputs_) * rank_ * size_of(dtype));
  const View all(saved_ ? pass.address(*saved_) : memory.get(), dtype, stride + outputs_, rank_,
                 pass.device());
  Joint found{{View(all.data, dtype, rank_, input_.cols, all.device).with_stride(stride), false, memory},
              {rows_of(all, stride, outputs_), false, memory},
              kept_hidden_ ? pass.matrix(*kept_hidden_) : pass.matrix(pass.tokens(), rank_, dtype)};
  if (pass.is_backward()) return found;
  pass.add({}, all);
  for (const One& one : each_) {
    if (!one.projected) pass.copy(pass.input(one.a), rows_of(found.a.view, one.first_rank, one.rank));
    pass.scale(pass.input(one.a + 1), {one.scale},
               rows_of(found.b.view, one.first_output, one.outputs).columns(one.first_rank, one.rank));
  }
  return found;
}

Matrix Adapters::forward(Pass& pass, const Matrix& x, const ConstView& addend, const Matrix& out) const {
  const Matrix term = place_for_term(pass, out);
  const Joint all = joint(pass);
  if (has_a_) {
    product(pass, {x.view}, {all.a.view}, all.hidden);
  } else {
    pass.add({}, all.hidden.view);
  }
  for (const One& one : each_) {
    if (one.projected) pass.add({pass.input(one.a)}, all.hidden.view.columns(one.first_rank, one.rank));
  }
  return product(pass, {all.hidden.view}, {all.b.view}, term, addend);
}

Matrix Adapters::backward(Pass& pass, const Matrix& grad, const ConstView& addend, const Matrix* out) const {
  const bool has_term = out != nullptr && has_a_;
  Matrix term = has_term ? place_for_term(pass, *out) : read_only(addend);
  if (!has_term && !have_grads()) return term;
  const Matrix dy = as_operand(pass, grad);
  const Joint all = joint(pass);
  if (b_has_grad_) differentiate_b(pass, dy, all.hidden);
  const Matrix dhidden =
      product(pass, {dy.view}, {all.b.view, true}, pass.matrix(pass.tokens(), rank_, dy.view.dtype));
  if (a_has_grad_) differentiate_a(pass, dhidden);
  for (const One& one : each_) {
    if (one.projected) pass.add({dhidden.view.columns(one.first_rank, one.rank)}, pass.input_grad(one.a));
  }
  return has_term ? product(pass, {dhidden.view}, {all.a.view, true}, term, addend) : term;
}

void Adapters::differentiate_a(Pass& pass, const Matrix& dhidden) const {
  const Matrix x =
      as_operand(pass, replayable_ != nullptr ? in_memory(pass, replayable_->replay(pass), input_.dtype)
                                              : pass.matrix(kept_input_.value()));
  const Matrix all =
      product(pass, {dhidden.view, true}, {x.view, true}, pass.matrix(rank_, input_.cols, x.view.dtype));
  for (const One& one : each_) {
    if (!one.projected) pass.copy(rows_of(all.view, one.first_rank, one.rank), pass.input_grad(one.a));
  }
}

void Adapters::differentiate_b(Pass& pass, const Matrix& dy, const Matrix& hidden) const {
  const Matrix all =
      product(pass, {dy.view, true}, {hidden.view, true}, pass.matrix(outputs_, rank_, dy.view.dtype));
  for (const One& one : each_) {
    pass.scale(rows_of(all.view, one.first_output, one.outputs).columns(one.first_rank, one.rank),
               {one.scale}, pass.input_grad(one.a + 1));
  }
}

}  // namespace fuse8::chain
