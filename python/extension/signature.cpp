#include "signature.hpp"

#include <nanobind/stl/string.h>

#include <algorithm>

#include "description.hpp"

namespace fuse8::python {
namespace {

// Null for a step of another kind.
const step::Mixture* mixture_of(const Step* step) {
  if (const auto* layer = std::get_if<step::ExpertLinear>(step)) return &layer->mixture;
  const auto* both = std::get_if<step::Experts>(step);
  return both != nullptr ? &both->mixture : nullptr;
}

// That of a tensor for all of a group.
Shape joint_shape(std::span<const ChainTensor> group, bool is_matrix, const step::Mixture* mixture) {
  const ChainTensor& leader = group[0];
  if (leader.rows < 0) return {leader.rows, leader.cols};
  if (mixture != nullptr) {
    return is_matrix ? Shape{mixture->experts, leader.rows / mixture->experts, leader.cols}
                     : Shape{leader.rows, leader.cols};
  }
  std::int64_t size = 0;
  for (const ChainTensor& tensor : group) size += is_matrix ? tensor.rows : tensor.cols;
  return is_matrix ? Shape{size, leader.cols} : Shape{size};
}

}  // namespace

Signature::Signature(std::string name, std::int64_t width, Arg steps, Arg recipe, Arg dtype, Arg inputs,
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
  guesses = weight.exponent_step > 0 && !weight.format.is_blockwise() && !options.recipe.input.delayed;
}

std::int64_t Signature::flops(bool is_backward) const {
  std::int64_t total = 0;
  for (const auto& [group, elements] : weights_) {
    const bool passes_on = std::count(wanted.begin(), wanted.begin() + group.first, true) > 0;
    total += 2 * elements * (is_backward ? int{passes_on} + int{chain().inputs()[group.first].has_grad} : 1);
  }
  return total;
}

DType Signature::checked(const std::string& what, Arg dtype) const {
  if (is_high_precision(to_dtype(dtype))) return to_dtype(dtype);
  refuse("{} is {}, but it must be torch.float32, torch.float16 or torch.bfloat16", what, dtype);
}

void Signature::check_input(const ChainTensor& tensor, Arg description, const Shape& shape,
                            bool is_wanted) const {
  if (is_high_precision(tensor.dtype.value_or(DType::F32))) checked(tensor.name, description[0]);
  const int dims = nb::cast<int>(description[1]);
  const std::int64_t needed = tensor.rows < 0 ? std::max(dims, 1) : std::ssize(shape);
  if (dims != needed) refuse("{} has {} dimensions, but it needs {}", tensor.name, dims, needed);
  if (is_wanted && !tensor.has_grad) refuse("{} requires a gradient, but it must be a constant", tensor.name);
}

// Checks the group that starts at `first`, and returns its size.
std::size_t Signature::add_group(std::span<const ChainTensor> tensors, std::size_t first,
                                 const std::vector<Step>& steps, Arg inputs, std::vector<int>& frozen) {
  const ChainTensor& leader = tensors[first];
  const Step* const own = leader.step < 0 ? nullptr : &steps[leader.step];
  const auto* linear = std::get_if<step::Linear>(own);
  // After a linear step's weights and biases come matrices that each stand alone: scales, and adapters.
  const std::size_t place_in_step = std::ranges::count(tensors.first(first), leader.step, &ChainTensor::step);
  const bool is_alone = linear != nullptr && place_in_step >= linear->outputs.size() * (linear->bias ? 2 : 1);
  const std::size_t count = linear == nullptr || is_alone ? 1 : linear->outputs.size();
  const step::Mixture* const mixture = mixture_of(own);
  const bool is_head = std::get_if<step::LinearLoss>(own) != nullptr;
  const bool is_weight = mixture != nullptr ? leader.name.ends_with(" weight")
                                            : (linear != nullptr || is_head) && place_in_step == 0;
  const bool is_matrix = is_weight || is_alone || leader.name.ends_with(" scale_inv");
  const Shape shape = joint_shape(tensors.subspan(first, count), is_matrix, mixture);
  if (is_weight || (is_alone && leader.has_grad && leader.rows != ChainTensor::kTokens)) {
    const std::int64_t each = shape[shape.size() - 2] * shape.back();
    weights_.push_back({{first, count}, mixture != nullptr ? mixture->top_k * each : each});
  }
  if (is_weight && !is_head) {
    linears.emplace_back(first, count);
    experts.push_back(mixture != nullptr ? mixture->experts : 0);
  }
  if (leader.dtype == DType::I64 && mixture == nullptr) labels = first;
  bool is_computed = false;
  for (std::size_t place = first; place < first + count; ++place) {
    check_input(tensors[place], inputs[place], shape, wanted.at(place));
    is_computed = is_computed || wanted[place];
  }
  const bool is_addend =
      own != nullptr && mixture == nullptr && linear == nullptr && leader.rows == ChainTensor::kTokens;
  if (is_computed && is_addend) {
    const auto is_add = [](const Step& later) { return std::holds_alternative<step::Add>(later); };
    const bool ends = std::all_of(steps.begin() + leader.step, steps.end(), is_add);
    const bool starts =
        leader.step == 0 && !is_add(*own) && wanted[0] && std::ranges::none_of(steps, [](const Step& other) {
          return std::holds_alternative<step::Add>(other) && std::get<step::Add>(other).skip;
        });
    if (ends || starts) (ends ? like_result : like_input).push_back(first);
    is_computed = !ends && !starts;
  }
  for (std::size_t place = first; place < first + count && !is_computed; ++place) {
    frozen.push_back(static_cast<int>(place));
  }
  if (is_computed) {
    groups.push_back({first, count});
    results.push_back({shape, to_dtype(inputs[first][0])});
  }
  return count;
}

// A layer's state is found by its weights, so backward always gets those.
void Signature::list_kept() {
  std::vector<bool> is_kept;
  for (const auto tensors : {chain().inputs(), chain().outputs()}) {
    for (const ChainTensor& tensor : tensors) is_kept.push_back(tensor.read_by_backward);
  }
  for (const auto& [first, count] : linears) std::fill_n(is_kept.begin() + first, count, true);
  for (std::size_t place = 0; place < is_kept.size(); ++place) {
    if (is_kept[place]) kept.push_back(place);
  }
}

}  // namespace fuse8::python
