// `fuse8::Chain` on PyTorch's tensors: it allocates for the two calls, and checks what a view cannot tell.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <optional>

#include "description.hpp"
#include "plan/inspect.hpp"

namespace fuse8::python {
namespace {

using Shape = std::vector<std::int64_t>;

// Three floats for the guesses of a weight's layer. It goes by its storage, which FSDP2 keeps while it frees
// and refills the memory. Any guess is safe, so nothing is ever freed: a slot just passes on to another
// weight.
float* guesses_for(Arg weight, Device device) {
  static std::map<int, std::span<float>> tables;
  static std::map<std::pair<std::uintptr_t, std::int64_t>, std::size_t> slots;
  std::span<float>& table = tables[device.is_cuda() ? device.index() : -1];
  if (table.empty()) table = detail::spare_floats(device);
  if (slots.size() >= table.size() / 3) slots.clear();
  const std::pair key{nb::cast<std::uintptr_t>(weight.attr("untyped_storage")().attr("_cdata")),
                      nb::cast<std::int64_t>(weight.attr("storage_offset")())};
  return &table[3 * slots.try_emplace(key, slots.size()).first->second];
}

// Inputs whose gradients are one tensor, and so come from one launch.
struct Group {
  std::size_t first;
  std::size_t count;
};

// A tensor to allocate. Its shape may start with `kTokens`, for the leading dimensions of another.
struct Form {
  Shape shape;
  DType dtype;
};

class BoundChain {
 public:
  BoundChain(std::string name, std::int64_t width, Arg steps, Arg recipe, Arg dtype, Arg inputs,
             bool recording)
      : name_(std::move(name)) {
    const std::vector<Step> listed = to_steps(steps);
    const DType input_dtype = checked("the input", inputs[0][0]);
    ChainOptions options{to_recipe(recipe), checked("autocast's dtype", dtype), input_dtype};
    options.name = name_;
    const Chain whole(width, listed, options);
    for (const Arg input : inputs) wanted.push_back(recording && nb::cast<bool>(input[2]));
    has_backward = std::ranges::count(wanted, true) > 0;
    for (std::size_t place = 0; place < whole.inputs().size();) {
      place += add_group(whole.inputs(), place, listed, inputs, options.frozen);
    }
    chain_.emplace(width, listed, options);
    for (const ChainTensor& out : chain().outputs())
      outputs.push_back({{out.rows, out.cols}, out.dtype.value()});
    list_kept();
    const Quantizer& weight = options.recipe.weight;
    guesses_ = weight.exponent_step > 0 && !weight.format.is_blockwise();
  }

  [[nodiscard]] const Chain& chain() const { return chain_.value(); }

  nb::list forward(Arg tensors, Arg states) const {
    std::vector<nb::object> inputs;
    for (const Arg tensor : tensors) inputs.push_back(nb::borrow(tensor));
    Call call(inputs.at(0));
    const Shape shape = shape_of(inputs[0]);
    if (shape.empty() || shape.back() != chain().inputs()[0].cols) {
      refuse("the input has shape {}, but its last dimension must be {}", shape, chain().inputs()[0].cols);
    }
    const std::vector<ConstView> read = views(call, inputs, chain().inputs());
    nb::list results;
    std::vector<View> written;
    for (const Form& form : outputs) written.push_back(allocate(call, form, shape, results));
    const auto size = static_cast<std::int64_t>(chain().saved_size(read[0].rows));
    const Workspace saved = bytes(allocate(call, {{size}, DType::Byte}, shape, results));
    const std::vector<LinearState> remembered = to_states(call, states, inputs);
    launch(call, &Chain::forward, ChainForward{read, written, saved, remembered}, remembered);
    return results;
  }

  nb::list backward(Arg output_grads, Arg kept_tensors, Arg saved, Arg states) const {
    std::vector<nb::object> grads, tensors(wanted.size() + outputs.size(), nb::none());
    for (const Arg grad : output_grads) grads.push_back(nb::borrow(grad));
    for (std::size_t k = 0; k < kept.size(); ++k) tensors[kept[k]] = kept_tensors[k];
    Call call(grads.at(0));
    const std::vector<ConstView> given = views(call, grads, chain().outputs());
    const std::vector<ConstView> read = views(call, tensors, chain().inputs());
    std::vector<View> sums, written(wanted.size());
    for (std::size_t k = wanted.size(); k < tensors.size(); ++k) sums.push_back(call.matrix(tensors[k]));

    const Shape shape = shape_of(grads[0]);
    nb::list all;
    for (std::size_t k = 0; k < groups_.size(); ++k) {
      View rest = allocate(call, results[k], shape, all);
      for (std::size_t place = groups_[k].first; place < groups_[k].first + groups_[k].count; ++place) {
        const ChainTensor& tensor = chain().inputs()[place];
        const std::int64_t rows = tensor.rows == ChainTensor::kTokens ? rest.rows : tensor.rows;
        written[place] = {rest.data, rest.dtype, rows, tensor.cols, rest.device};
        rest = rest.columns(rows * tensor.cols, 0);
      }
    }
    const std::vector<LinearState> remembered = to_states(call, states, tensors);
    launch(call, &Chain::backward,
           ChainBackward{{read, sums, bytes(call.matrix(saved)), remembered}, given, written}, remembered);
    return all;
  }

  [[nodiscard]] std::vector<nb::object> spread(Arg all) const {
    std::vector<nb::object> grads(wanted.size(), nb::none());
    for (std::size_t k = 0; k < groups_.size(); ++k) {
      const auto [first, count] = groups_[k];
      Shape sizes;
      for (const ChainTensor& tensor : chain().inputs().subspan(first, count)) {
        sizes.push_back(results[k].shape.size() == 2 ? tensor.rows : tensor.cols);
      }
      const nb::object parts = count == 1 ? nb::make_tuple(all[k]) : all[k].attr("split_with_sizes")(sizes);
      for (std::size_t j = 0; j < count; ++j) {
        if (wanted[first + j]) grads[first + j] = parts[j];
      }
    }
    return grads;
  }

  [[nodiscard]] std::int64_t flops(bool is_backward) const {
    std::int64_t total = 0;
    for (const auto& [first, count] : linears) {
      const bool passes_on = std::count(wanted.begin(), wanted.begin() + first, true) > 0;
      for (const ChainTensor& weight : chain().inputs().subspan(first, count)) {
        total += 2 * weight.rows * weight.cols * (is_backward ? int{passes_on} + int{weight.has_grad} : 1);
      }
    }
    return total;
  }

  // _core.pyi describes these.
  std::vector<bool> wanted;
  bool has_backward = false;
  std::vector<std::pair<std::size_t, std::size_t>> linears;
  std::vector<std::size_t> kept;
  std::vector<Form> outputs, results;

 private:
  template <class... Args>
  [[noreturn]] void refuse(const std::string& pattern, const Args&... args) const {
    throw nb::value_error(nb::str(("{}: " + pattern).c_str()).format(name_, args...).c_str());
  }

  DType checked(const std::string& what, Arg dtype) const {
    if (is_high_precision(to_dtype(dtype))) return to_dtype(dtype);
    refuse("{} is {}, but it must be torch.float32, torch.float16 or torch.bfloat16", what, dtype);
  }

  // Checks the group that starts at `first`, and returns its size.
  std::size_t add_group(std::span<const ChainTensor> tensors, std::size_t first,
                        const std::vector<Step>& steps, Arg inputs, std::vector<int>& frozen) {
    const ChainTensor& leader = tensors[first];
    const auto* linear = leader.step < 0 ? nullptr : std::get_if<step::Linear>(&steps[leader.step]);
    const std::size_t count = linear == nullptr ? 1 : linear->outputs.size();
    const bool is_weight = linear != nullptr && tensors[first - 1].step != leader.step;
    const bool is_matrix = is_weight || leader.rows == ChainTensor::kTokens;
    if (is_weight) linears.emplace_back(first, count);
    std::int64_t size = 0;
    bool is_wanted = false;
    for (std::size_t place = first; place < first + count; ++place) {
      const ChainTensor& tensor = tensors[place];
      checked(tensor.name, inputs[place][0]);
      const int dims = nb::cast<int>(inputs[place][1]);
      const int needed = is_weight ? 2 : is_matrix ? std::max(dims, 1) : 1;
      if (dims != needed) refuse("{} has {} dimensions, but it needs {}", tensor.name, dims, needed);
      size += is_matrix ? tensor.rows : tensor.cols;
      is_wanted = is_wanted || wanted.at(place);
    }
    for (std::size_t place = first; place < first + count && !is_wanted; ++place)
      frozen.push_back(static_cast<int>(place));
    if (is_wanted) {
      groups_.push_back({first, count});
      results.push_back({is_matrix ? Shape{size, leader.cols} : Shape{size}, to_dtype(inputs[first][0])});
    }
    return count;
  }

  // A layer's state is found by its weights, so backward always gets those.
  void list_kept() {
    std::vector<bool> is_kept;
    for (const auto tensors : {chain().inputs(), chain().outputs()}) {
      for (const ChainTensor& tensor : tensors) is_kept.push_back(tensor.read_by_backward);
    }
    for (const auto& [first, count] : linears) std::fill_n(is_kept.begin() + first, count, true);
    for (std::size_t place = 0; place < is_kept.size(); ++place) {
      if (is_kept[place]) kept.push_back(place);
    }
  }

  std::vector<ConstView> views(Call& call, const std::vector<nb::object>& tensors,
                               std::span<const ChainTensor> planned) const {
    std::vector<ConstView> result;
    result.reserve(planned.size());
    for (const ChainTensor& expected : planned) {
      const Arg tensor = tensors.at(result.size());
      if (!tensor.is_none() && !call.is_on_device(tensor)) {
        refuse("{} is on {}, but it must be on {} like the input", expected.name, tensor.attr("device"),
               call.device().is_cuda() ? "cuda:" + std::to_string(call.device().index()) : "cpu");
      }
      result.emplace_back(call.matrix(tensor));
    }
    return result;
  }

  static View allocate(Call& call, const Form& form, const Shape& like, nb::list& into) {
    Shape shape = form.shape[0] == ChainTensor::kTokens && !like.empty() ? like : form.shape;
    shape.back() = form.shape.back();
    const auto [tensor, view] = call.allocate(shape, form.dtype);
    into.append(tensor);
    return view;
  }

  static Workspace bytes(const View& view) { return {view.data, static_cast<std::size_t>(view.cols)}; }

  std::vector<LinearState> to_states(Call& call, Arg states, const std::vector<nb::object>& tensors) const {
    std::vector<LinearState> result(linears.size());
    for (std::size_t k = 0; k < nb::len(states); ++k) {
      const nb::object state = states[k];
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      const auto floats = [&](int j) { return reinterpret_cast<float*>(nb::cast<std::uintptr_t>(state[j])); };
      result.at(k) = {floats(0), floats(1), call.matrix(state[2]).data};
    }
    for (std::size_t k = 0; k < linears.size() && guesses_; ++k) {
      result[k].scales = guesses_for(tensors[linears[k].first], call.device());
    }
    return result;
  }

  template <class Args>
  void launch(Call& call, void (Chain::*pass)(const Args&, const Context&) const, const Args& args,
              const std::vector<LinearState>& states) const {
    const Context context = call.context(chain().workspace_size(args));
    // Threads that share a stream also share its weight caches, and the GIL makes them take turns.
    std::optional<nb::gil_scoped_release> unlocked;
    if (std::ranges::none_of(states, &LinearState::weight_cache)) unlocked.emplace();
    (chain().*pass)(args, context);
  }

  std::string name_;
  std::optional<Chain> chain_;
  std::vector<Group> groups_;  // Those with a gradient, in the order of `results`.
  bool guesses_ = false;
};

nb::list to_python(const std::vector<Form>& forms) {
  nb::list result;
  for (const Form& form : forms) result.append(nb::make_tuple(form.shape, from_dtype(form.dtype)));
  return result;
}

}  // namespace

void define_chain(nb::module_& m) {
  nb::class_<BoundChain>(m, "Chain")
      .def(nb::init<std::string, std::int64_t, Arg, Arg, Arg, Arg, bool>())
      .def_ro("wanted", &BoundChain::wanted)
      .def_ro("has_backward", &BoundChain::has_backward)
      .def_ro("linears", &BoundChain::linears)
      .def_ro("kept", &BoundChain::kept)
      .def_prop_ro("output_forms", [](const BoundChain& c) { return to_python(c.outputs); })
      .def_prop_ro("result_forms", [](const BoundChain& c) { return to_python(c.results); })
      .def("saved_size",
           [](const BoundChain& c, std::int64_t tokens) { return c.chain().saved_size(tokens); })
      .def("weight_cache_size",
           [](const BoundChain& c, std::size_t k) { return c.chain().weight_cache_size(k); })
      .def("flops", &BoundChain::flops)
      .def("forward", &BoundChain::forward)
      .def("backward", &BoundChain::backward)
      .def("spread", &BoundChain::spread);
}

}  // namespace fuse8::python
