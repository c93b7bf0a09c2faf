#include "plan/inspect.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "cuda/hooks.hpp"

namespace fuse8::detail {

std::vector<std::string> knob_names() { return {cuda::kKnobNames.begin(), cuda::kKnobNames.end()}; }

void set_knob(std::string_view name, int value) {
  const auto* found = std::ranges::find(cuda::kKnobNames, name);
  if (found == cuda::kKnobNames.end()) {
    std::string names;
    for (const std::string_view known : cuda::kKnobNames)
      names.append(names.empty() ? "" : ", ").append(known);
    fail("set_knob: name is \"{}\", but it must be one of {}", name, names);
  }
  cuda::knob_overrides.at(found - cuda::kKnobNames.begin()) = value < 0 ? std::nullopt : std::optional(value);
}

void observe_launches(void (*observer)(const char* kernel)) { cuda::launch_observer = observer; }

}  // namespace fuse8::detail
