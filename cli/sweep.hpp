// Launch choices to try in place of the library's own.
#pragma once

#include <string>
#include <vector>

namespace fuse8::cli {

struct Knob {
  std::string name;
  int value = 0;
};

using Setting = std::vector<Knob>;

// Every combination of the values in words like "knob=1,2,4". No words give one empty setting.
std::vector<Setting> parse_sweeps(const std::vector<std::string>& words);

std::string name_of(const Setting& setting);

void set_knobs(const Setting& setting);
void restore_knobs(const Setting& setting);

}  // namespace fuse8::cli
