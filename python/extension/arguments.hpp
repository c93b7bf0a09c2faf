// From Python's tuples to the C++ API's structs. fuse8/_core.pyi gives their layouts.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>

#include "fuse8/fuse8.hpp"

namespace fuse8::python {

template <class T>
T* pointer(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): addresses arrive as integers.
}

inline Device to_device(int index) { return index < 0 ? Device::cpu() : Device::cuda(index); }

// Reads a tuple's items in turn. A braced initialiser evaluates in order, so it can be made of these calls.
class Fields {
 public:
  explicit Fields(nanobind::handle items) : items_(nanobind::cast<nanobind::tuple>(items)) {}

  nanobind::object next() { return items_[index_++]; }
  template <class T>
  T number() {
    return nanobind::cast<T>(next());
  }
  template <class Enum>
  Enum choice() {
    return static_cast<Enum>(number<std::uint8_t>());
  }
  template <class T>
  T* address() {
    return pointer<T>(number<std::uintptr_t>());
  }

 private:
  nanobind::tuple items_;
  std::size_t index_ = 0;
};

// The arguments of one call, which are all on its context's device.
class Call {
 public:
  explicit Call(nanobind::handle context) {
    Fields f(context);
    device_ = to_device(f.number<int>());
    context_ = {.stream = f.address<void>(), .workspace = {f.address<void>(), f.number<std::size_t>()}};
  }

  [[nodiscard]] const Context& context() const { return context_; }

  [[nodiscard]] View view(nanobind::handle items) const {
    if (items.is_none()) return {};
    Fields f(items);
    const View dense{f.address<void>(), f.choice<DType>(), f.number<std::int64_t>(), f.number<std::int64_t>(),
                     device_};
    return dense.with_stride(f.number<std::int64_t>());
  }

  [[nodiscard]] Output output(nanobind::handle items) const {
    Fields f(items);
    return {view(f.next()),     view(f.next()),   f.choice<Scaling>(), f.address<const float>(),
            f.address<float>(), scales(f.next()), scales(f.next()),    {f.number<bool>(), f.number<float>()},
            f.number<bool>()};
  }

  [[nodiscard]] Source source(nanobind::handle items) const {
    Fields f(items);
    const auto matrix = [&] { return ConstView(view(f.next())); };
    switch (f.number<int>()) {
      case 0:
        return Values{matrix()};
      case 1:
        return Activated{f.choice<Activation>(), matrix()};
      case 2:
        return ActivationGrad{f.choice<Activation>(), matrix(), matrix()};
      case 3:
        return Gated{f.choice<Activation>(), matrix(), matrix()};
      case 4:
        return GatedGrad{f.choice<Activation>(), matrix(), matrix(), matrix()};
      case 5:
        return Normalized{matrix(), matrix(), matrix(), matrix(), matrix(), f.choice<GammaMode>()};
      case 6:
        return Dequantized{matrix(), f.choice<Scaling>(), scales(f.next()), f.choice<Direction>(),
                           f.number<bool>()};
      default:
        throw nanobind::value_error("a source starts with its kind, from 0 to 6");
    }
  }

  // Always the native kernels: the workspace then depends on the shape alone.
  static NormOptions norm_options(nanobind::handle items) {
    Fields f(items);
    return {f.choice<Norm>(), f.number<float>(), f.choice<GammaMode>(), Backend::Native};
  }

 private:
  static Scales scales(nanobind::handle items) {
    if (items.is_none()) return {};
    Fields f(items);
    return {f.address<void>(), f.number<std::int64_t>(), f.number<std::int64_t>()};
  }

  Device device_;
  Context context_;
};

}  // namespace fuse8::python
