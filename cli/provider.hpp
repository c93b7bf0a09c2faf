// The implementations that the benchmark compares.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "cli/machine.hpp"
#include "cli/operands.hpp"

namespace fuse8::cli {

// How a peer's right answer may differ from ours.
struct Leeway {
  bool rounds_twice = false;  // The values may pass through the input's dtype on their way out.
  bool any_scale = false;     // The call cannot ask for block scales that are powers of two.
};

// A case bound to one buffer set. `run` does nothing but call the library.
struct Call {
  Work run{};
  Workspace workspace{};
  Leeway leeway{};
};

class Provider {
 public:
  explicit Provider(std::string name) : name_(std::move(name)) {}
  Provider(const Provider&) = delete;
  Provider& operator=(const Provider&) = delete;
  virtual ~Provider() = default;

  [[nodiscard]] const std::string& name() const { return name_; }
  // False for a case that it should not even be listed under.
  [[nodiscard]] virtual bool competes_in(const Case& /*c*/) const { return true; }
  // A refusal is an exception, from here or from the call. Calls share the provider's scratch memory, and
  // stay valid until it prepares another case or shape.
  virtual Call prepare(const Case& c, const BufferSet& set) = 0;

 protected:
  // Enough for most calls, so that allocation stays out of the time of a first call.
  static constexpr std::size_t kFirstWorkspaceBytes = std::size_t{32} << 20;

 private:
  std::string name_;
};

// fuse8's C++ API. With `Backend::Cudnn` it stands for cuDNN.
std::unique_ptr<Provider> make_native_provider(const Machine& machine, Backend backend);

// A library with the nvte ABI. The operations of `overlay`, unless it is empty, take the place of its own.
std::unique_ptr<Provider> make_nvte_provider(const Machine& machine, const std::string& library,
                                             const std::string& overlay);

}  // namespace fuse8::cli
