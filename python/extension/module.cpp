// fuse8._core: the C++ API on plain integers, so that it needs no PyTorch to build or to load.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <exception>
#include <utility>
#include <vector>

#include "arguments.hpp"

namespace fuse8::python {
namespace {

namespace nb = nanobind;
using Arg = nb::handle;
using Count = std::int64_t;

// A CPU call takes as long as its work, and a launch can wait for room in the stream.
template <class... Parameters, class... Arguments>
void run(void (*operation)(Parameters...), const Arguments&... arguments) {
  const nb::gil_scoped_release unlocked;
  operation(arguments...);
}

// nanobind refuses None unless each parameter allows it.
template <class... Parameters>
void define(nb::module_& module, const char* name, void (*function)(Parameters...)) {
  module.def(name, function, (static_cast<void>(sizeof(Parameters)), nb::arg().none())...);
}

View shaped(Count rows, Count cols) { return {nullptr, DType::F32, rows, cols, Device::cpu()}; }

void define_queries(nb::module_& m) {
  m.attr("version") = FUSE8_VERSION;
  m.def("compiled_architectures", [] { return system_info().cuda_architectures; });
  m.def("can_run_on", [](int device) { return can_run_on(to_device(device)); });
  m.def("scale_shape", [](std::uint8_t scaling, std::uint8_t direction, Count rows, Count cols) {
    const ScaleShape shape = scale_shape(Scaling{scaling}, Direction{direction}, rows, cols);
    return std::pair{shape.rows, shape.cols};
  });
  m.def("dbias_workspace_size", [](Count rows, Count cols) {
    return quantize_dbias_workspace_size(Values{shaped(rows, cols)}, {}, {shaped(1, cols)});
  });
  constexpr NormOptions kNative{.kind = Norm::Rms, .backend = Backend::Native};
  m.def("norm_forward_workspace_size", [=](Count rows, Count cols) {
    const View x = shaped(rows, cols);
    return norm_workspace_size(
        NormForward{.x = x, .gamma = shaped(1, cols), .z = {x}, .rsigma = shaped(1, rows)}, kNative);
  });
  m.def("norm_backward_workspace_size", [=](Count rows, Count cols) {
    const View x = shaped(rows, cols);
    return norm_workspace_size(
        NormBackward{.dz = x, .x = x, .rsigma = shaped(1, rows), .gamma = shaped(1, cols), .dx = x}, kNative);
  });
}

void cast(Arg source, Arg out, Arg dbias, Arg context) {
  const Call c(context);
  if (dbias.is_none()) {
    run(quantize, c.source(source), c.output(out), c.context());
  } else {
    run(quantize_dbias, c.source(source), c.output(out), ColumnSums{c.view(dbias)}, c.context());
  }
}

void cast_many(Arg inputs, Arg outputs, Arg context) {
  const Call c(context);
  std::vector<ConstView> views;
  std::vector<Output> targets;
  for (const Arg input : inputs) views.emplace_back(c.view(input));
  for (const Arg output : outputs) targets.push_back(c.output(output));
  run(quantize_many, views, targets, c.context());
}

void decode(Arg stored, Arg out, Arg context) {
  const Call c(context);
  run(dequantize, c.output(stored), c.view(out), c.context());
}

void forward(Arg x, Arg gamma, Arg beta, Arg z, Arg mu, Arg rsigma, Arg residual, Arg sum, Arg options,
             Arg context) {
  const Call c(context);
  const NormForward args{c.view(x),  c.view(gamma),  c.view(beta),     c.output(z),
                         c.view(mu), c.view(rsigma), c.view(residual), c.view(sum)};
  run(norm_forward, args, Call::norm_options(options), c.context());
}

void backward(Arg dz, Arg x, Arg mu, Arg rsigma, Arg gamma, Arg add, Arg dx, Arg dgamma, Arg dbeta,
              Arg options, Arg context) {
  const Call c(context);
  const NormBackward args{c.view(dz),  c.view(x),  c.view(mu),     c.view(rsigma), c.view(gamma),
                          c.view(add), c.view(dx), c.view(dgamma), c.view(dbeta)};
  run(norm_backward, args, Call::norm_options(options), c.context());
}

void flip(Arg x, Arg out, Arg context) {
  const Call c(context);
  run(transpose, c.view(x), c.view(out), c.context());
}

void flip_and_sum(Arg x, std::uintptr_t scale_inv, Arg out, Arg dbias, Arg context) {
  const Call c(context);
  run(transpose_dbias, c.view(x), pointer<const float>(scale_inv), c.view(out), ColumnSums{c.view(dbias)},
      c.context());
}

void reorder(Arg x, Count first, Count second, Arg out, Arg context) {
  const Call c(context);
  run(swap_first_dims, c.view(x), first, second, c.view(out), c.context());
}

void find_amax(Arg source, std::uintptr_t amax, Arg context) {
  const Call c(context);
  run(compute_amax, c.source(source), pointer<float>(amax), c.context());
}

void find_scale(Arg amax, Arg scale, std::uint8_t fp8, bool power_of_two, float amax_epsilon, Arg context) {
  const Call c(context);
  run(compute_scale, ScaleFromAmax{c.view(amax), c.view(scale), DType{fp8}, {power_of_two, amax_epsilon}},
      c.context());
}

void roll(Arg history, Arg scale, Arg new_history, Arg new_scale, std::uint8_t fp8, std::uint8_t choice,
          float margin, Arg context) {
  const Call c(context);
  const DelayedUpdate args{
      c.view(history),    c.view(scale), c.view(new_history), c.view(new_scale), DType{fp8},
      AmaxChoice{choice}, margin};
  run(update_delayed_scales, args, c.context());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ArgumentError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const UnsupportedError& error) {
    PyErr_SetString(PyExc_NotImplementedError, error.what());
  }
}

void define_module(nb::module_& m) {
  nb::register_exception_translator(translate);
  define_queries(m);
  define(m, "quantize", cast);
  define(m, "quantize_many", cast_many);
  define(m, "dequantize", decode);
  define(m, "norm_forward", forward);
  define(m, "norm_backward", backward);
  define(m, "transpose", flip);
  define(m, "transpose_dbias", flip_and_sum);
  define(m, "swap_first_dims", reorder);
  define(m, "compute_amax", find_amax);
  define(m, "compute_scale", find_scale);
  define(m, "update_delayed_scales", roll);
}

}  // namespace
}  // namespace fuse8::python

NB_MODULE(_core, module) { fuse8::python::define_module(module); }
