#include "nvte/settings.hpp"

#include <cstdint>

#include "nvte/operand.hpp"

namespace fuse8::nvte {
namespace {

// Every default is zero.
template <class Payload>
Payload attribute(Config config, NVTEQuantizationConfigAttribute which) {
  Payload value{};
  read_attribute(config.handle, which, &value, sizeof(value));
  return value;
}

bool flag(Config config, NVTEQuantizationConfigAttribute which) {
  return attribute<std::uint8_t>(config, which) != 0;
}

}  // namespace

Settings read_settings(Config config) {
  Settings settings;
  if (config.handle == nullptr) return settings;
  if (NVTETensor noop = attribute<NVTETensor>(config, kNVTEQuantizationConfigNoopTensor)) {
    settings.noop = noop_flag(Handle(noop));
  }
  settings.rule.power_of_two = flag(config, kNVTEQuantizationConfigForcePow2Scales);
  settings.rule.amax_epsilon = attribute<float>(config, kNVTEQuantizationConfigAmaxEpsilon);
  settings.mxfp8_2d = flag(config, kNVTEQuantizationConfigMXFP82DQuantization);
  settings.stochastic_rounding = flag(config, kNVTEQuantizationConfigStochasticRounding);
  return settings;
}

const float* noop_flag(const Handle& noop) { return scalar(Operand("noop", noop), kNVTERowwiseData); }

}  // namespace fuse8::nvte
