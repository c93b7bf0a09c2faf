#include "cli/sweep.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "cli/parse.hpp"
#include "plan/inspect.hpp"

namespace fuse8::cli {
namespace {

void require_knob(const std::string& name) {
  std::string names;
  for (const std::string& known : detail::knob_names()) {
    if (known == name) return;
    names += fmt::format(" {}", known);
  }
  throw std::invalid_argument(fmt::format("there is no knob '{}'; the knobs are{}", name, names));
}

}  // namespace

std::vector<Setting> parse_sweeps(const std::vector<std::string>& words) {
  std::vector<Setting> settings(1);
  for (const std::string& word : words) {
    const std::size_t equals = std::min(word.find('='), word.size());
    const std::string name = word.substr(0, equals);
    require_knob(name);
    std::vector<int> values = parse_integers<int>(word.substr(std::min(equals + 1, word.size())), ',');
    if (values.empty())
      throw std::invalid_argument(fmt::format("'{}' is no sweep: give KNOB=V1,V2,...", word));
    std::sort(values.begin(), values.end());
    values.erase(std::unique(values.begin(), values.end()), values.end());
    for (const Knob& knob : settings.front()) {
      if (knob.name == name) throw std::invalid_argument(fmt::format("knob '{}' is swept twice", name));
    }

    std::vector<Setting> product;
    for (const Setting& setting : settings) {
      for (const int value : values) product.emplace_back(setting).push_back({name, value});
    }
    settings = std::move(product);
  }
  return settings;
}

std::string name_of(const Setting& setting) {
  std::string name;
  for (const Knob& knob : setting)
    name += fmt::format("{}{}={}", name.empty() ? "" : " ", knob.name, knob.value);
  return name;
}

void set_knobs(const Setting& setting) {
  for (const Knob& knob : setting) detail::set_knob(knob.name, knob.value);
}

void restore_knobs(const Setting& setting) {
  for (const Knob& knob : setting) detail::set_knob(knob.name, -1);
}

}  // namespace fuse8::cli
