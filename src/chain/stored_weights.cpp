#include "chain/stored_weights.hpp"

#include "chain/weights.hpp"

namespace fuse8::chain {
namespace {

// With zeros in their padding.
View scales_of(Pass& pass, const Operand& operand, std::int64_t used_cols) {
  const Scales& scales = operand.matrix.scale_inv;
  const View all(scales.data, DType::F32, scales.rows, scales.cols, pass.device());
  pass.add({}, all.columns(used_cols, all.cols - used_cols));
  return all;
}

Operand as_it_lies(Pass& pass, const OperandShape& shape, const ConstView& x, const ConstView& scales) {
  const bool needs_no_padding =
      is_aligned(x) && x.row_stride == x.cols && x.rows == padded(x.rows) && x.cols % kChunk == 0;
  const View own = read_only(x).view;
  Operand operand = shape.take(pass, nullptr, needs_no_padding ? own : View{});
  if (x.rows == 0 || x.cols == 0) return operand;
  if (operand.matrix.data.data != own.data) {
    pass.launch([&](const Context& context) {
      pass.engine().swap_first_dims(x, 1, x.rows, operand.matrix.data, context);
    });
    clear_padding(pass, operand);
  }
  pass.add({scales}, scales_of(pass, operand, scales.cols).columns(0, scales.cols));
  return operand;
}

// Two launches for any number of matrices: the transpose of the stack has them side by side.
void transpose_each(Pass& pass, const ConstView& stack, int count, const View& out) {
  const Block memory = pass.take(stack.rows * stack.cols * size_of(stack.dtype));
  const View beside(memory.get(), stack.dtype, stack.cols, stack.rows, pass.device());
  const View parted(memory.get(), stack.dtype, out.rows, out.cols, pass.device());
  pass.launch([&](const Context& context) {
    pass.engine().transpose(stack, nullptr, beside, {}, context);
    pass.engine().swap_first_dims(parted, stack.cols, count, out, context);
  });
}

}  // namespace

void check_stored(const Planner& planner, const Format& format) {
  if (scaling_of(format) == Scaling::Block2D) return;
  planner.refuse("stored is set and the recipe's weights are {}, but they must be Block2D",
                 name_of(scaling_of(format)));
}

std::size_t add_stored_scales(Planner& planner, const std::string& name, std::size_t weight, int experts) {
  const ChainTensor& codes = planner.plan.inputs[weight];
  return planner.add_constant({name, experts * numerics::ceil_div(codes.rows / experts, kChunk),
                               numerics::ceil_div(codes.cols, kChunk), DType::F32});
}

Operand StoredWeights::part(Pass& pass, std::size_t k) const {
  return as_it_lies(pass, {format_, parts_[k].rows, parts_[k].cols}, parts_[k], scales_[k]);
}

Operand StoredWeights::transposed(Pass& pass) const {
  std::int64_t rows = 0;
  bool has_seam_in_block = false;
  for (const ConstView& x : parts_) {
    has_seam_in_block = has_seam_in_block || rows % kChunk != 0;
    rows += x.rows;
  }
  if (has_seam_in_block) return cast_across_seams(pass, rows);

  Operand operand = OperandShape(format_, parts_[0].cols, rows).take(pass, nullptr);
  const View scales = scales_of(pass, operand, numerics::ceil_div(rows, kChunk));
  clear_padding(pass, operand);
  std::int64_t first = 0;
  for (std::size_t k = 0; k < parts_.size(); first += parts_[k++].rows) {
    if (parts_[k].rows == 0 || parts_[k].cols == 0) continue;
    const View data = operand.matrix.data.columns(first, parts_[k].rows);
    pass.launch([&](const Context& context) {
      pass.engine().transpose(parts_[k], nullptr, data, {}, context);
      pass.engine().transpose(scales_[k], nullptr, scales.columns(first / kChunk, scales_[k].rows), {},
                              context);
    });
  }
  return operand;
}

// A block would have two scales, so the values are cast again. That is exact for scales that are powers of
// two, down to the new scale's subnormals.
Operand StoredWeights::cast_across_seams(Pass& pass, std::int64_t rows) const {
  const Matrix whole = pass.matrix(rows, parts_[0].cols, DType::F32);
  std::int64_t first = 0;
  for (std::size_t k = 0; k < parts_.size(); first += parts_[k++].rows) {
    const Operand own = part(pass, k);
    emit_source(pass, values_of(own.matrix), {.rowwise = rows_of(whole.view, first, parts_[k].rows)}, {});
  }
  const ConstView values = whole.view;
  return Weights({&values, 1}, rows, format_).cast_afresh(pass, {nullptr, {format_.dtype, 1, 0.0F}}, true);
}

Operand stored_stack(Pass& pass, const ConstView& x, const ConstView& scales, const Format& format,
                     int experts, bool transposed) {
  const std::int64_t rows = x.rows / experts, row_blocks = scales.rows / experts;
  if (!transposed) return as_it_lies(pass, OperandShape::grouped(format, rows, x.cols, experts), x, scales);
  Operand operand = OperandShape::grouped(format, x.cols, rows, experts).take(pass, nullptr);
  transpose_each(pass, x, experts, operand.matrix.data);
  transpose_each(pass, scales, experts, scales_of(pass, operand, row_blocks).columns(0, row_blocks));
  return operand;
}

}  // namespace fuse8::chain
