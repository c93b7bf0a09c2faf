// `fuse8::Chain` on PyTorch's tensors. It checks what a view cannot tell: their devices and their dimensions.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "call.hpp"
#include "plan/inspect.hpp"

namespace fuse8::python {
namespace {

// A step's name, and then its fields in order.
Step to_step(Arg fields) {
  const auto name = nb::cast<std::string>(fields[0]);
  const auto flag = [&](int k) { return nb::cast<bool>(fields[k]); };
  if (name == "norm") {
    return step::Norm{to_enum<Norm>(fields[1]), nb::cast<float>(fields[2]), flag(3),
                      to_enum<GammaMode>(fields[4]), flag(5)};
  }
  if (name == "linear") return step::Linear{nb::cast<std::vector<std::int64_t>>(fields[1]), flag(2), flag(3)};
  if (name == "activation") return step::Activation{to_enum<Activation>(fields[1]), flag(2)};
  if (name == "add") return step::Add{flag(1)};
  throw nb::value_error(("there is no step called " + name).c_str());
}

Quantizer to_quantizer(Arg quantizer) {
  return {to_format(quantizer.attr("format")), nb::cast<int>(quantizer.attr("exponent_step")),
          nb::cast<bool>(quantizer.attr("delayed")), nb::cast<float>(quantizer.attr("margin"))};
}

Recipe to_recipe(Arg recipe) {
  const nb::object roles = recipe.attr("_quantizers")();
  return {to_quantizer(roles[0]), to_quantizer(roles[1]), to_quantizer(roles[2]),
          nb::cast<bool>(recipe.attr("fast_accumulation")), nb::cast<bool>(recipe.attr("emulate"))};
}

std::vector<LinearState> to_states(Call& call, Arg states) {
  std::vector<LinearState> result;
  for (const Arg state : states) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto floats = [&](int k) { return reinterpret_cast<float*>(nb::cast<std::uintptr_t>(state[k])); };
    result.push_back({floats(0), floats(1), call.matrix(state[2]).data});
  }
  return result;
}

class BoundChain {
 public:
  BoundChain(const std::string& name, std::int64_t width, Arg steps, Arg recipe, Arg dtype, Arg input_dtype,
             std::vector<int> frozen)
      : name_(name),
        chain_(width, to_steps(steps),
               {to_recipe(recipe), to_dtype(dtype), to_dtype(input_dtype), true, std::move(frozen), name}) {}

  [[nodiscard]] const Chain& chain() const { return chain_; }

  void forward(Arg inputs, Arg outputs, Arg saved, Arg states) const {
    const nb::object first = inputs[0];
    Call call(first);
    const auto read = checked(call, inputs, chain_.inputs());
    const auto written = views(call, outputs);
    const auto remembered = to_states(call, states);
    launch(call, &Chain::forward, ChainForward{read, written, bytes(call, saved), remembered}, remembered);
  }

  void backward(Arg inputs, Arg outputs, Arg saved, Arg states, Arg output_grads, Arg input_grads) const {
    const nb::object first = output_grads[0];
    Call call(first);
    const auto read = checked(call, inputs, chain_.inputs());
    const auto kept = views(call, outputs);
    const auto remembered = to_states(call, states);
    const auto given = checked(call, output_grads, chain_.outputs());
    const auto written = views(call, input_grads);
    launch(call, &Chain::backward,
           ChainBackward{{read, kept, bytes(call, saved), remembered}, given, written}, remembered);
  }

 private:
  static std::vector<Step> to_steps(Arg steps) {
    std::vector<Step> result;
    for (const Arg fields : steps) result.push_back(to_step(fields));
    return result;
  }

  static std::vector<View> views(Call& call, Arg tensors) {
    std::vector<View> result;
    for (const Arg tensor : tensors) result.push_back(call.matrix(tensor));
    return result;
  }

  static Workspace bytes(Call& call, Arg tensor) {
    const View view = call.matrix(tensor);
    return {view.data, static_cast<std::size_t>(view.cols)};
  }

  std::vector<ConstView> checked(Call& call, Arg tensors, std::span<const ChainTensor> planned) const {
    std::vector<ConstView> result;
    result.reserve(planned.size());
    for (const Arg tensor : tensors) {
      if (result.size() < planned.size() && !tensor.is_none() && !call.is_on_device(tensor)) {
        const std::string device =
            call.device().is_cuda() ? "cuda:" + std::to_string(call.device().index()) : "cpu";
        throw nb::value_error(nb::str("{}: {} is on {}, but it must be on {} like the input")
                                  .format(name_, planned[result.size()].name, tensor.attr("device"), device)
                                  .c_str());
      }
      result.emplace_back(call.matrix(tensor));
    }
    return result;
  }

  template <class Args>
  void launch(Call& call, void (Chain::*pass)(const Args&, const Context&) const, const Args& args,
              const std::vector<LinearState>& states) const {
    const Context context = call.context(chain_.workspace_size(args));
    // Threads that share a stream also share its weight caches, and the GIL makes them take turns.
    std::optional<nb::gil_scoped_release> unlocked;
    if (std::ranges::none_of(states, &LinearState::weight_cache)) unlocked.emplace();
    (chain_.*pass)(args, context);
  }

  std::string name_;
  Chain chain_;
};

std::vector<ChainTensor> listed(std::span<const ChainTensor> tensors) {
  return {tensors.begin(), tensors.end()};
}

}  // namespace

void define_chain(nb::module_& m) {
  nb::class_<ChainTensor>(m, "ChainTensor")
      .def_ro("name", &ChainTensor::name)
      .def_ro("rows", &ChainTensor::rows)
      .def_ro("cols", &ChainTensor::cols)
      .def_ro("has_grad", &ChainTensor::has_grad)
      .def_ro("read_by_backward", &ChainTensor::read_by_backward)
      .def_ro("step", &ChainTensor::step);
  nb::class_<BoundChain>(m, "Chain")
      .def(nb::init<const std::string&, std::int64_t, Arg, Arg, Arg, Arg, std::vector<int>>())
      .def("inputs", [](const BoundChain& c) { return listed(c.chain().inputs()); })
      .def("outputs", [](const BoundChain& c) { return listed(c.chain().outputs()); })
      .def("saved_size",
           [](const BoundChain& c, std::int64_t tokens) { return c.chain().saved_size(tokens); })
      .def("weight_cache_size",
           [](const BoundChain& c, std::size_t k) { return c.chain().weight_cache_size(k); })
      .def("forward", &BoundChain::forward)
      .def("backward", &BoundChain::backward);
  m.def("spare_floats", [](int device) {
    const std::span<float> floats = detail::spare_floats(device < 0 ? Device::cpu() : Device::cuda(device));
    return nb::make_tuple(reinterpret_cast<std::uintptr_t>(floats.data()), floats.size());
  });
}

}  // namespace fuse8::python
