#include "description.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace fuse8::python {
namespace {

// A step's name, and then its fields in order.
Step to_step(Arg fields) {
  const auto name = nb::cast<std::string>(fields[0]);
  const auto flag = [&](int k) { return nb::cast<bool>(fields[k]); };
  const auto count = [&](int k) { return nb::cast<int>(fields[k]); };
  const auto number = [&](int k) { return nb::cast<float>(fields[k]); };
  const auto loss = [&]() -> LossOptions {
    return {to_enum<Reduction>(fields[1]), nb::cast<std::int64_t>(fields[2]), number(3), number(4),
            number(5)};
  };
  // Programs that were exported by earlier releases lack the last fields.
  const auto last_flag = [](Arg own, std::size_t k) { return nb::len(own) > k && nb::cast<bool>(own[k]); };
  const auto mixture = [&] { return step::Mixture{count(1), count(2), flag(3), flag(4)}; };
  if (name == "norm") {
    return step::Norm{to_enum<Norm>(fields[1]), number(2), flag(3), to_enum<GammaMode>(fields[4]), flag(5)};
  }
  if (name == "linear") {
    step::Linear linear{nb::cast<std::vector<std::int64_t>>(fields[1]), flag(2), flag(3), number(4)};
    if (nb::len(fields) == 5) return linear;
    linear.stored = flag(5);
    for (const Arg own : fields[6])
      linear.adapters.push_back({nb::cast<int>(own[0]), nb::cast<float>(own[1]), last_flag(own, 2)});
    return linear;
  }
  if (name == "activation") return step::Activation{to_enum<Activation>(fields[1]), flag(2)};
  if (name == "add") return step::Add{flag(1)};
  if (name == "rotate") {
    return step::Rotate{{count(1), count(2), count(3), count(4), count(5)},
                        count(6),
                        to_enum<Pairing>(fields[7]),
                        flag(8),
                        to_enum<NormSpan>(fields[9]),
                        number(10),
                        to_enum<GammaMode>(fields[11])};
  }
  if (name == "loss") return step::Loss{loss()};
  if (name == "linear_loss") return step::LinearLoss{nb::cast<std::int64_t>(fields[6]), flag(7), loss()};
  if (name == "experts")
    return step::Experts{mixture(), count(5), to_enum<Activation>(fields[6]), to_enum<Gate>(fields[7]),
                         last_flag(fields, 8)};
  if (name == "expert_linear") return step::ExpertLinear{mixture(), count(5), flag(6), last_flag(fields, 7)};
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
