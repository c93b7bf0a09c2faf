// Activations and their gradients, plain and gated.
#include "transformer_engine/activation.h"

#include <cstdint>

#include "core/fail.hpp"
#include "fuse8/quantize.hpp"
#include "nvte/outputs.hpp"
#include "nvte/serve.hpp"
#include "transformer_engine/transpose.h"

namespace fuse8::nvte {
namespace {

Gated gate_of(Activation f, const Operand& x, const Call& call) {
  const ConstView packed = plain_matrix(x, call);
  if (packed.cols % 2 != 0) {
    fail("{} is {}; its last extent needs to be even, to split into two halves", x.name(),
         describe(x.data().shape));
  }
  const std::int64_t half = packed.cols / 2;
  return {f, packed.columns(0, half), packed.columns(half, half)};
}

void store_gated_grad(Activation f, const Operand& grad, const Operand& x, const Operand& out,
                      cudaStream_t stream) {
  const Call call = locate({&grad, &x, &out});
  const Gated gate = gate_of(f, x, call);
  const GatedGrad source{f, plain_matrix(grad, call), gate.a, gate.b};
  require_shape_of(x, out);
  quantize(source, destination(out, call), {.stream = stream});
}

template <Activation F>
void activated(Handle input, Handle output, cudaStream_t stream) {
  const Operand x("input", input);
  const Operand out("output", output);
  const Call call = locate({&x, &out});
  const Activated source{F, plain_matrix(x, call)};
  quantize(source, destination_like(x, out, call), {.stream = stream});
}

template <Activation F>
void activation_grad(Handle grad, Handle input, Handle output, cudaStream_t stream) {
  const Operand g("grad", grad);
  const Operand x("input", input);
  const Operand out("output", output);
  require_shape_of(x, g);
  const Call call = locate({&g, &x, &out});
  const ActivationGrad source{F, plain_matrix(g, call), plain_matrix(x, call)};
  quantize(source, destination_like(x, out, call), {.stream = stream});
}

template <Activation F>
void gated(Handle input, Handle output, cudaStream_t stream) {
  const Operand x("input", input);
  const Operand out("output", output);
  const Call call = locate({&x, &out});
  const Gated source = gate_of(F, x, call);
  quantize(source, destination(out, call), {.stream = stream});
}

template <Activation F>
void gated_grad(Handle grad, Handle input, Handle output, cudaStream_t stream) {
  store_gated_grad(F, Operand("grad", grad), Operand("input", input), Operand("output", output), stream);
}

template <Activation F>
void gated_grad_2d(Handle input, Handle act_input, Handle output, cudaStream_t stream) {
  const Operand grad("input", input);
  const Operand x("act_input", act_input);
  require_two_dims(grad);
  require_two_dims(x);
  store_gated_grad(F, grad, x, Operand("output", output), stream);
}

}  // namespace

extern "C" {

void nvte_gelu(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_gelu>(__func__, activated<Activation::Gelu>, input, output, stream);
}
void nvte_silu(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_silu>(__func__, activated<Activation::Silu>, input, output, stream);
}
void nvte_relu(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_relu>(__func__, activated<Activation::Relu>, input, output, stream);
}
void nvte_qgelu(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_qgelu>(__func__, activated<Activation::QuickGelu>, input, output, stream);
}
void nvte_srelu(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_srelu>(__func__, activated<Activation::SquaredRelu>, input, output, stream);
}

void nvte_dgelu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_dgelu>(__func__, activation_grad<Activation::Gelu>, grad, input, output, stream);
}
void nvte_dsilu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_dsilu>(__func__, activation_grad<Activation::Silu>, grad, input, output, stream);
}
void nvte_drelu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_drelu>(__func__, activation_grad<Activation::Relu>, grad, input, output, stream);
}
void nvte_dqgelu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_dqgelu>(__func__, activation_grad<Activation::QuickGelu>, grad, input, output, stream);
}
void nvte_dsrelu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_dsrelu>(__func__, activation_grad<Activation::SquaredRelu>, grad, input, output, stream);
}

void nvte_geglu(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_geglu>(__func__, gated<Activation::Gelu>, input, output, stream);
}
void nvte_swiglu(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_swiglu>(__func__, gated<Activation::Silu>, input, output, stream);
}
void nvte_reglu(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_reglu>(__func__, gated<Activation::Relu>, input, output, stream);
}
void nvte_qgeglu(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_qgeglu>(__func__, gated<Activation::QuickGelu>, input, output, stream);
}
void nvte_sreglu(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_sreglu>(__func__, gated<Activation::SquaredRelu>, input, output, stream);
}
void nvte_glu(NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_glu>(__func__, gated<Activation::Sigmoid>, input, output, stream);
}

void nvte_dgeglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_dgeglu>(__func__, gated_grad<Activation::Gelu>, grad, input, output, stream);
}
void nvte_dswiglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_dswiglu>(__func__, gated_grad<Activation::Silu>, grad, input, output, stream);
}
void nvte_dreglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_dreglu>(__func__, gated_grad<Activation::Relu>, grad, input, output, stream);
}
void nvte_dqgeglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_dqgeglu>(__func__, gated_grad<Activation::QuickGelu>, grad, input, output, stream);
}
void nvte_dsreglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_dsreglu>(__func__, gated_grad<Activation::SquaredRelu>, grad, input, output, stream);
}
void nvte_dglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream) {
  serve<nvte_dglu>(__func__, gated_grad<Activation::Sigmoid>, grad, input, output, stream);
}

void nvte_dgeglu_cast_transpose(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                cudaStream_t stream) {
  serve<nvte_dgeglu_cast_transpose>(__func__, gated_grad_2d<Activation::Gelu>, input, act_input, output,
                                    stream);
}
void nvte_dswiglu_cast_transpose(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                 cudaStream_t stream) {
  serve<nvte_dswiglu_cast_transpose>(__func__, gated_grad_2d<Activation::Silu>, input, act_input, output,
                                     stream);
}
void nvte_dreglu_cast_transpose(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                cudaStream_t stream) {
  serve<nvte_dreglu_cast_transpose>(__func__, gated_grad_2d<Activation::Relu>, input, act_input, output,
                                    stream);
}
void nvte_dqgeglu_cast_transpose(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                 cudaStream_t stream) {
  serve<nvte_dqgeglu_cast_transpose>(__func__, gated_grad_2d<Activation::QuickGelu>, input, act_input, output,
                                     stream);
}
void nvte_dsreglu_cast_transpose(NVTETensor input, NVTETensor act_input, NVTETensor output,
                                 cudaStream_t stream) {
  serve<nvte_dsreglu_cast_transpose>(__func__, gated_grad_2d<Activation::SquaredRelu>, input, act_input,
                                     output, stream);
}

}  // extern "C"
}  // namespace fuse8::nvte
