// Which tensor parameters or config attributes a host library has.
//
// An older host throws for those that it lacks. A newer one has some whose meaning fuse8 cannot know, so a
// handle is served only while they keep the values of a new handle.
#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstring>
#include <exception>
#include <vector>

#include "nvte/buffers.hpp"

namespace fuse8::nvte {

// `Field` is NVTETensorParam or NVTEQuantizationConfigAttribute.
template <class Field>
class HostFields {
 public:
  using Getter = void (*)(void* handle, Field field, void* buffer, std::size_t bytes, std::size_t* written);

  // Tries every field of the new handle `fresh`. Those for which `unserved` holds are watched from then on.
  void probe(Getter getter, void* fresh, bool (*unserved)(Field)) {
    getter_ = getter;
    for (std::size_t index = 0; index < kMostFields; ++index) {
      Watched entry{static_cast<Field>(index), 0, {}};
      try {
        getter(fresh, entry.field, entry.fresh.data(), entry.fresh.size(), &entry.bytes);
      } catch (const std::exception&) {
        continue;
      }
      known_.set(index);
      if (unserved(entry.field)) watched_.push_back(entry);
    }
  }

  // Leaves `value` as it is if the host lacks the field.
  void read(void* handle, Field field, void* value, std::size_t bytes) const {
    if (known_[static_cast<std::size_t>(field)]) getter_(handle, field, value, bytes, nullptr);
  }

  [[nodiscard]] bool any_unserved_set(void* handle) const {
    for (const Watched& entry : watched_) {
      Payload value{};
      getter_(handle, entry.field, value.data(), value.size(), nullptr);
      if (differs(entry, value)) return true;
    }
    return false;
  }

 private:
  static constexpr std::size_t kMostFields = 32;
  using Payload = std::array<unsigned char, 256>;

  struct Watched {
    Field field;
    std::size_t bytes;
    Payload fresh;
  };

  static bool differs(const Watched& entry, const Payload& value) {
    if (entry.bytes != sizeof(NVTEBasicTensor)) return value != entry.fresh;
    // A buffer's padding and unused extents may hold anything.
    NVTEBasicTensor buffer{};
    std::memcpy(&buffer, value.data(), sizeof(buffer));
    return present(buffer);
  }

  Getter getter_ = nullptr;
  std::bitset<kMostFields> known_;
  std::vector<Watched> watched_;
};

}  // namespace fuse8::nvte
