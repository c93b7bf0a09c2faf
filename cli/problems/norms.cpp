#include "cli/problem.hpp"
#include "support/chain_reference.hpp"
#include "support/gemm_reference.hpp"

namespace fuse8::cli {
namespace {

void add_parameters(Problem& p, Operands& o, bool has_beta) {
  if (p.test.add) o.add = p.input(p.shape);
  o.gamma = p.input({1, p.shape.cols});
  if (has_beta) o.beta = p.input({1, p.shape.cols});
}

Operation forward(Norm kind, const Operands& o, Backend backend) {
  const NormOptions options{.kind = kind, .epsilon = kEpsilon, .backend = backend};
  const NormForward args{o.x,  o.gamma, o.beta, o.out, o.mu, o.rsigma, o.sum.present() ? o.add : View{},
                         o.sum};
  return bind(norm_workspace_size(args, options), norm_forward, args, options);
}

// A residual sum is checked on its own.
reference::ChainResults normalized(Norm kind, const Line& at, const Operands& o) {
  const Dense x = at(o.sum.present() ? o.sum : o.x);
  return reference::run_chain({step::Norm{kind, kEpsilon, o.beta.present()}}, {.dtype = DType::F32},
                              {x, at(o.gamma), at(o.beta)}, {o.grad.present() ? at(o.grad) : x});
}

}  // namespace

void define_norm_forward(Problem& p, Operands& o) {
  const Norm kind = p.test.norm;
  o.x = p.input(p.shape);
  add_parameters(p, o, kind == Norm::Layer);
  o.out = p.output(p.shape);
  if (kind == Norm::Layer) o.mu = p.result({1, p.shape.rows}, DType::F32);
  o.rsigma = p.result({1, p.shape.rows}, DType::F32);
  if (p.test.add) o.sum = p.result(p.shape);
  p.call = [=](Backend backend) { return forward(kind, o, backend); };
  p.expected = [=](const Line& at, const Operands&) { return normalized(kind, at, o).outputs[0]; };
}

void define_norm_backward(Problem& p, Operands& o) {
  const Norm kind = p.test.norm;
  o.x = p.input(p.shape);
  o.grad = p.input(p.shape);
  add_parameters(p, o, false);
  if (kind == Norm::Layer) o.mu = p.plain(DType::F32, {1, p.shape.rows});
  o.rsigma = p.plain(DType::F32, {1, p.shape.rows});
  o.out = p.output(p.shape);
  o.dgamma = p.result({1, p.shape.cols});
  if (kind == Norm::Layer) o.dbias = p.result({1, p.shape.cols});
  p.prepare = [=] { return forward(kind, o, Backend::Native); };  // For the statistics.
  p.call = [=](Backend backend) {
    const NormOptions options{.kind = kind, .epsilon = kEpsilon, .backend = backend};
    const NormBackward args{o.grad, o.x, o.mu, o.rsigma, o.gamma, o.add, o.out.rowwise, o.dgamma, o.dbias};
    return bind(norm_workspace_size(args, options), norm_backward, args, options);
  };
  p.expected = [=](const Line& at, const Operands&) {
    const Dense dx = normalized(kind, at, o).input_grads[0];
    return o.add.present() ? reference::plus(dx, at(o.add)) : dx;
  };
}

void define_norm_then_add(Problem& p, Operands& o) {
  const Norm kind = p.test.norm;
  o.x = p.input(p.shape);
  add_parameters(p, o, false);
  o.out = p.output(p.shape);
  p.call = [=](Backend) {
    const Chain chain(o.x.cols, {step::Norm{kind, kEpsilon}, step::Add{}},
                      {.dtype = o.x.dtype, .training = false});
    const std::array<ConstView, 3> inputs{o.x, o.gamma, o.add};
    const std::array outputs{o.out.rowwise};
    return Operation{chain.workspace_size(ChainForward{inputs, outputs}), [=](const Context& context) {
                       chain.forward({inputs, outputs}, context);
                     }};
  };
  p.expected = [=](const Line& at, const Operands&) {
    return reference::plus(normalized(kind, at, o).outputs[0], at(o.add));
  };
}

}  // namespace fuse8::cli
