// The cases as calls of the C++ API.
#include <array>
#include <vector>

#include "cli/provider.hpp"
#include "fuse8/fuse8.hpp"

namespace fuse8::cli {
namespace {

// The columns of q, k and v.
std::array<View, 3> parts_of(const View& packed, const Heads& heads) {
  return {packed.columns(0, heads.q_cols()), packed.columns(heads.q_cols(), heads.k_cols()),
          packed.columns(heads.q_cols() + heads.k_cols(), heads.v_cols())};
}

Source source_of(const Case& c, const Operands& o) {
  switch (c.op) {
    case Op::RotaryGrad: {
      const step::Rotate step = rotate_of(c, o.x.cols);
      const auto [dq, dk, dv] = parts_of(o.x, step.heads);
      return RotaryGrad{step.heads, {step.width, step.pairing, o.cos, o.sin}, dq, dk, dv};
    }
    case Op::Activated:
      return Activated{.f = c.f, .x = o.x};
    case Op::ActivationGrad:
      return ActivationGrad{.f = c.f, .grad = o.grad, .x = o.x};
    case Op::Gated:
      return Gated{.f = c.f, .a = o.a(), .b = o.b()};
    case Op::GatedGrad:
      return GatedGrad{.f = c.f, .grad = o.grad, .a = o.a(), .b = o.b()};
    default:
      return Values{.x = o.x};
  }
}

class NativeProvider final : public Provider {
 public:
  NativeProvider(const Machine& machine, Backend backend)
      : Provider(backend == Backend::Cudnn ? "cudnn" : "fuse8"),
        backend_(backend),
        stream_(machine.info().stream),
        workspace_(machine.info().device, kFirstWorkspaceBytes) {}

  [[nodiscard]] bool competes_in(const Case& c) const override {
    return backend_ != Backend::Cudnn || c.is_norm();
  }

  Call prepare(const Case& c, const BufferSet& set) override {
    const Operands& o = set.tensors.front();
    switch (c.op) {
      case Op::NormForward:
        return forward_call(c, o);
      case Op::NormBackward:
        return backward_call(c, o);
      case Op::Transpose:
        return transpose_call(c, o);
      case Op::Rotary:
      case Op::QkNormBackward:
        return rotary_call(c, o);
      case Op::LossForward:
      case Op::LossBackward:
        return loss_call(c, o);
      case Op::NormThenAdd:
        return chain_call(c, o);
      case Op::CastMany:
        return many_call(set);
      default:
        return quantize_call(c, o);
    }
  }

 private:
  template <class Body>
  Call make_call(std::size_t workspace_bytes, const Body& body) {
    Context context;
    context.stream = stream_;
    if (workspace_bytes != 0) context.workspace = {workspace_.reserve(workspace_bytes), workspace_bytes};
    Call call;
    call.run = [body, context] { body(context); };
    call.workspace = context.workspace;
    call.leeway.rounds_twice = backend_ == Backend::Cudnn;
    return call;
  }

  [[nodiscard]] NormOptions options_of(const Case& c) const {
    return {.kind = c.norm, .epsilon = kEpsilon, .backend = backend_};
  }

  Call forward_call(const Case& c, const Operands& o) {
    const NormOptions options = options_of(c);
    const NormForward args{.x = o.x,
                           .gamma = o.gamma,
                           .beta = o.beta,
                           .z = o.out,
                           .mu = o.mu,
                           .rsigma = o.rsigma,
                           .residual = o.add,
                           .sum = o.sum};
    return make_call(norm_workspace_size(args, options),
                     [args, options](const Context& context) { norm_forward(args, options, context); });
  }

  Call backward_call(const Case& c, const Operands& o) {
    const NormOptions options = options_of(c);
    const NormBackward args{.dz = o.grad,
                            .x = o.x,
                            .mu = o.mu,
                            .rsigma = o.rsigma,
                            .gamma = o.gamma,
                            .add = o.add,
                            .dx = o.out.rowwise,
                            .dgamma = o.dgamma,
                            .dbeta = o.dbias};
    return make_call(norm_workspace_size(args, options),
                     [args, options](const Context& context) { norm_backward(args, options, context); });
  }

  Call transpose_call(const Case& c, const Operands& o) {
    if (!c.dbias)
      return make_call(0, [o](const Context& context) { transpose(o.x, o.out.columnwise, context); });
    const ColumnSums dbias{.out = o.dbias};
    return make_call(transpose_dbias_workspace_size(o.x, o.out.columnwise, dbias),
                     [o, dbias](const Context& context) {
                       transpose_dbias(o.x, o.scale, o.out.columnwise, dbias, context);
                     });
  }

  Call rotary_call(const Case& c, const Operands& o) {
    const step::Rotate step = rotate_of(c, o.x.cols);
    const Rotation rotation{step.width, step.pairing, o.cos, o.sin};
    const QkNorm norm{step.norm, step.epsilon, step.gamma_mode, o.gamma, o.gamma};
    const auto [q, k, v] = parts_of(o.out.rowwise, step.heads);
    if (c.op == Op::Rotary) {
      const RotaryForward args{step.heads, rotation, norm, o.x, q, k, v};
      return make_call(0, [args](const Context& context) { rotary_forward(args, context); });
    }
    const auto grads = parts_of(o.grad, step.heads);
    const QkNormBackward args{step.heads, rotation, norm, o.x, grads[0], grads[1], q, k, o.dgamma, o.dbias};
    return make_call(qk_norm_workspace_size(args),
                     [args](const Context& context) { qk_norm_backward(args, context); });
  }

  Call loss_call(const Case& c, const Operands& o) {
    return make_call(cross_entropy_workspace_size(o.x.rows), [op = c.op, o](const Context& context) {
      if (op == Op::LossForward) {
        cross_entropy_forward({o.x, o.labels, o.out.rowwise, o.rsigma}, {Reduction::None}, context);
      } else {
        cross_entropy_backward({o.x, o.labels, o.rsigma, o.dloss, o.out.rowwise}, {Reduction::None}, context);
      }
    });
  }

  Call chain_call(const Case& c, const Operands& o) {
    const Chain chain(o.x.cols, {step::Norm{c.norm, kEpsilon}, step::Add{}},
                      {.dtype = o.x.dtype, .training = false});
    const std::array<ConstView, 3> inputs{o.x, o.gamma, o.add};
    const std::array outputs{o.out.rowwise};
    return make_call(chain.workspace_size(ChainForward{inputs, outputs}), [=](const Context& context) {
      chain.forward({inputs, outputs}, context);
    });
  }

  Call many_call(const BufferSet& set) {
    std::vector<ConstView> inputs;
    std::vector<Output> outputs;
    for (const Operands& o : set.tensors) {
      inputs.emplace_back(o.x);
      outputs.push_back(o.out);
    }
    return make_call(0,
                     [inputs, outputs](const Context& context) { quantize_many(inputs, outputs, context); });
  }

  Call quantize_call(const Case& c, const Operands& o) {
    const Source source = source_of(c, o);
    const Output out = o.out;
    if (!c.dbias)
      return make_call(0, [source, out](const Context& context) { quantize(source, out, context); });
    const ColumnSums dbias{.out = o.dbias};
    return make_call(
        quantize_dbias_workspace_size(source, out, dbias),
        [source, out, dbias](const Context& context) { quantize_dbias(source, out, dbias, context); });
  }

  Backend backend_;
  void* stream_;
  Pool workspace_;
};

}  // namespace

std::unique_ptr<Provider> make_native_provider(const Machine& machine, Backend backend) {
  return std::make_unique<NativeProvider>(machine, backend);
}

}  // namespace fuse8::cli
