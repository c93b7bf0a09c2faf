// Quantization config handles.
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/fail.hpp"
#include "nvte/errors.hpp"
#include "nvte/handles/payload.hpp"
#include "nvte/handles/table.hpp"
#include "nvte/library.hpp"

namespace fuse8::nvte {
namespace {

using Attribute = NVTEQuantizationConfigAttribute;
using transformer_engine::Float8BlockScaleTensorFormat;

struct ConfigRecord {
  static constexpr const char* kNoun = "quantization config";
  static constexpr std::uintptr_t kTag = 0x43;

  float amax_epsilon = 0;
  NVTETensor noop = nullptr;
  NVTETensor rng_state = nullptr;
  // The attributes of one byte, each at its own number.
  std::array<std::uint8_t, kNVTEQuantizationConfigNumAttributes> small{};
};

constinit HandleTable<ConfigRecord> table;

void require_known(Attribute attribute) {
  if (attribute < 0 || attribute >= kNVTEQuantizationConfigNumAttributes) {
    fail("attribute is {}; attributes run from 0 to {}", static_cast<int>(attribute),
         kNVTEQuantizationConfigNumAttributes - 1);
  }
}

void get_attribute(const ConfigRecord& record, Attribute attribute, void* buffer, std::size_t bytes,
                   std::size_t* written) {
  require_known(attribute);
  const auto give = [&](auto value) { give_payload(value, buffer, bytes, written); };
  switch (attribute) {
    case kNVTEQuantizationConfigAmaxEpsilon:
      return give(record.amax_epsilon);
    case kNVTEQuantizationConfigNoopTensor:
      return give(record.noop);
    case kNVTEQuantizationConfigRNGState:
      return give(record.rng_state);
    case kNVTEQuantizationConfigFloat8BlockScaleTensorFormat:
      return give(Float8BlockScaleTensorFormat::INVALID);
    default:
      return give(record.small[attribute]);
  }
}

void set_attribute(ConfigRecord& record, Attribute attribute, const void* buffer, std::size_t bytes) {
  require_known(attribute);
  switch (attribute) {
    case kNVTEQuantizationConfigAmaxEpsilon:
      record.amax_epsilon = take_payload<float>(buffer, bytes);
      break;
    case kNVTEQuantizationConfigNoopTensor:
      record.noop = take_payload<NVTETensor>(buffer, bytes);
      break;
    case kNVTEQuantizationConfigRNGState:
      record.rng_state = take_payload<NVTETensor>(buffer, bytes);
      break;
    case kNVTEQuantizationConfigFloat8BlockScaleTensorFormat:
      require_payload_room(buffer, bytes, sizeof(Float8BlockScaleTensorFormat));
      break;
    case kNVTEQuantizationConfigNVFP44Over6Mode: {
      const int mode = take_payload<std::uint8_t>(buffer, bytes);
      if (mode > kNVTENVFP44Over6MinMSE) fail("the NVFP4 4-over-6 mode is {}; modes run from 0 to 2", mode);
      record.small[attribute] = static_cast<std::uint8_t>(mode);
      break;
    }
    default:
      record.small[attribute] = take_payload<std::uint8_t>(buffer, bytes) != 0 ? 1 : 0;
  }
}

}  // namespace

void read_attribute(NVTEQuantizationConfig config, NVTEQuantizationConfigAttribute attribute, void* value,
                    std::size_t bytes) {
  get_attribute(table.at(config), attribute, value, bytes, nullptr);
}

extern "C" {

NVTEQuantizationConfig nvte_create_quantization_config() {
  return guarded(__func__, [] { return table.create(); });
}

void nvte_destroy_quantization_config(NVTEQuantizationConfig config) {
  if (config != nullptr) guarded(__func__, [&] { table.destroy(config); });
}

void nvte_set_quantization_config_attribute(NVTEQuantizationConfig config,
                                            NVTEQuantizationConfigAttribute attribute, const void* buffer,
                                            size_t bytes) {
  guarded(__func__, [&] { set_attribute(table.at(config), attribute, buffer, bytes); });
}

void nvte_get_quantization_config_attribute(NVTEQuantizationConfig config,
                                            NVTEQuantizationConfigAttribute attribute, void* buffer,
                                            size_t bytes, size_t* written) {
  guarded(__func__, [&] {
    // Asking for a payload's size takes no config.
    const bool size_only = config == nullptr && buffer == nullptr;
    get_attribute(size_only ? ConfigRecord() : table.at(config), attribute, buffer, bytes, written);
  });
}

}  // extern "C"
}  // namespace fuse8::nvte
