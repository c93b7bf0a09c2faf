// The operations behind fuse8.torch's functions, which have checked devices and shapes.
#include <optional>

#include "call.hpp"

namespace fuse8::python {
namespace {

using Count = std::int64_t;

// nanobind refuses None unless each parameter allows it.
template <class... Parameters>
void define(nb::module_& module, const char* name, void (*function)(Parameters...)) {
  module.def(name, function, (static_cast<void>(sizeof(Parameters)), nb::arg().none())...);
}

Source source_of(Call& c, Arg x, Arg activation, Arg b, Arg grad) {
  if (activation.is_none()) return Values{c.matrix(x)};
  const auto f = to_enum<Activation>(activation);
  if (b.is_none())
    return grad.is_none() ? Source(Activated{f, c.matrix(x)})
                          : ActivationGrad{f, c.matrix(grad), c.matrix(x)};
  if (grad.is_none()) return Gated{f, c.matrix(x), c.matrix(b)};
  return GatedGrad{f, c.matrix(grad), c.matrix(x), c.matrix(b)};
}

void store(Arg x, Arg activation, Arg b, Arg grad, Arg values, Arg cast, Arg dbias) {
  Call c(x);
  const Source source = source_of(c, x, activation, b, grad);
  const Output out = c.output(values, cast);
  if (dbias.is_none()) return run(quantize, source, out, c.context());
  const ColumnSums sums{c.matrix(dbias)};
  run(quantize_dbias, source, out, sums, c.context(quantize_dbias_workspace_size(source, out, sums)));
}

void store_many(Arg xs, Arg values, Arg casts) {
  const nb::object first = xs[0];
  Call c(first);
  std::vector<ConstView> inputs;
  std::vector<Output> outputs;
  for (std::size_t k = 0; k < nb::len(xs); ++k) {
    inputs.emplace_back(c.matrix(xs[k]));
    outputs.push_back(c.output(values[k], casts[k]));
  }
  run(quantize_many, inputs, outputs, c.context());
}

void decode(Arg stored, Arg out) {
  Call c(out);
  run(dequantize, c.output(stored, nb::none()), c.matrix(out), c.context());
}

// Always the native kernels, whose results depend on no batch. RMSNorm has no `mu`.
NormOptions norm_options(Arg mu, float epsilon, bool zero_centered) {
  return {mu.is_none() ? Norm::Rms : Norm::Layer, epsilon,
          zero_centered ? GammaMode::ZeroCentered : GammaMode::Plain, Backend::Native};
}

void forward(Arg x, Arg gamma, Arg beta, Arg values, Arg cast, Arg mu, Arg rsigma, Arg residual, Arg sum,
             float epsilon, bool zero_centered) {
  Call c(x);
  const NormForward args{c.matrix(x),  c.matrix(gamma),  c.matrix(beta),     c.output(values, cast),
                         c.vector(mu), c.vector(rsigma), c.matrix(residual), c.matrix(sum)};
  const NormOptions options = norm_options(mu, epsilon, zero_centered);
  run(norm_forward, args, options, c.context(norm_workspace_size(args, options)));
}

void backward(Arg dz, Arg x, Arg mu, Arg rsigma, Arg gamma, Arg add, Arg dx, Arg dgamma, Arg dbeta,
              bool zero_centered) {
  Call c(x);
  const NormBackward args{c.matrix(dz),  c.matrix(x),  c.vector(mu),     c.vector(rsigma), c.matrix(gamma),
                          c.matrix(add), c.matrix(dx), c.matrix(dgamma), c.matrix(dbeta)};
  const NormOptions options = norm_options(mu, 0.0F, zero_centered);
  run(norm_backward, args, options, c.context(norm_workspace_size(args, options)));
}

void flip(Arg x, Arg out, Arg scale_inv, Arg dbias) {
  Call c(x);
  const View from = c.matrix(x), to = c.matrix(out);
  if (dbias.is_none()) return run(transpose, from, to, c.context());
  const ColumnSums sums{c.matrix(dbias)};
  run(transpose_dbias, from, static_cast<const float*>(c.vector(scale_inv).data), to, sums,
      c.context(transpose_dbias_workspace_size(from, to, sums)));
}

void reorder(Arg x, Count first, Count second, Arg out) {
  Call c(x);
  run(swap_first_dims, c.matrix(x), first, second, c.matrix(out), c.context());
}

void find_amax(Arg x, Arg amax) {
  Call c(x);
  run(compute_amax, Source(Values{c.matrix(x)}), static_cast<float*>(c.matrix(amax).data), c.context());
}

void find_scale(Arg amax, Arg scale, Arg fp8, bool power_of_two, float amax_epsilon) {
  Call c(amax);
  run(compute_scale,
      ScaleFromAmax{c.vector(amax), c.vector(scale), to_dtype(fp8), {power_of_two, amax_epsilon}},
      c.context());
}

void roll(Arg history, Arg scale, Arg new_history, Arg new_scale, Arg fp8, Arg choice, float margin) {
  Call c(history);
  const DelayedUpdate args{
      c.matrix(history),           c.matrix(scale), c.matrix(new_history), c.matrix(new_scale), to_dtype(fp8),
      to_enum<AmaxChoice>(choice), margin};
  run(update_delayed_scales, args, c.context());
}

}  // namespace

void define_operations(nb::module_& m) {
  define(m, "quantize", store);
  define(m, "quantize_many", store_many);
  define(m, "dequantize", decode);
  define(m, "norm_forward", forward);
  define(m, "norm_backward", backward);
  define(m, "transpose", flip);
  define(m, "swap_first_dims", reorder);
  define(m, "compute_amax", find_amax);
  define(m, "compute_scale", find_scale);
  define(m, "update_delayed_scales", roll);
}

}  // namespace fuse8::python
