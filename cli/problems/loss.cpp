#include "cli/problem.hpp"
#include "support/loss_reference.hpp"

namespace fuse8::cli {

void define_loss(Problem& p, Operands& o) {
  constexpr LossOptions kOptions{Reduction::None};
  const bool is_forward = p.test.op == Op::LossForward;
  const Shape column{p.shape.rows, 1};
  o.x = p.input(p.shape);
  const View labels = p.plain(DType::I64, column), log_sums = p.plain(DType::F32, {1, column.rows});
  // Backward takes the losses for their own gradients.
  const View losses = is_forward ? p.result(column, DType::F32) : p.plain(DType::F32, column);
  o.out.rowwise = is_forward ? losses : p.result(p.shape);
  const auto label = [=](int64_t row, int64_t) { return static_cast<double>(row * 7919 % o.x.cols); };
  const std::size_t bytes = cross_entropy_workspace_size(column.rows);
  Operation forward =
      bind(bytes, cross_entropy_forward, LossForward{o.x, labels, losses, log_sums}, kOptions);
  const LossBackward backward{o.x, labels, log_sums, losses, o.out.rowwise};
  p.prepare = [=] {
    upload<int64_t>(reference::tabulate(column.rows, 1, label), labels);
    return forward;
  };
  p.call = [=](Backend) {
    return is_forward ? forward : bind(bytes, cross_entropy_backward, backward, kOptions);
  };
  p.expected = [=](const Line& at, const Operands&) {
    const auto found = reference::cross_entropy(at(o.x), {1, 1, {label(at.index, 0)}}, kOptions, at(losses));
    return is_forward ? found.loss : found.dlogits;
  };
  p.term_size = 0;
}

}  // namespace fuse8::cli
