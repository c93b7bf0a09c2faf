#include "description.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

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

}  // namespace

std::vector<Step> to_steps(Arg steps) {
  std::vector<Step> result;
  for (const Arg fields : steps) result.push_back(to_step(fields));
  return result;
}

Recipe to_recipe(Arg recipe) {
  const nb::object roles = recipe.attr("_quantizers")();
  return {to_quantizer(roles[0]), to_quantizer(roles[1]), to_quantizer(roles[2]),
          nb::cast<bool>(recipe.attr("fast_accumulation")), nb::cast<bool>(recipe.attr("emulate"))};
}

}  // namespace fuse8::python
