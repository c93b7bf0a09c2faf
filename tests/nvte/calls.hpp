// Random valid calls of every nvte operation, described so that a test can break any one argument.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "harness.hpp"
#include "harness/draws.hpp"

namespace nvte_test {

using fuse8::test::Dice;

enum class Use : std::uint8_t { Input, Output, Workspace, Flag };

enum class Fault : std::uint8_t {
  NullHandle,
  DestroyedHandle,
  NullPointer,
  Rank,
  Extent,
  Short,
  Dtype,
  Mode,
  Overlap,
  Overflow,
  HostMemory,
};

struct Argument {
  const char* name;
  Use use;
  TestTensor tensor;
  NVTETensor handle;                       // What the call passes.
  std::vector<NVTETensorParam> buffers{};  // Those that the operation uses, data first.
  std::vector<Fault> tolerated{};          // They leave this call valid.
};

struct Call {
  NVTETensor operator[](std::size_t k) const { return arguments[k].handle; }

  std::string function{};
  std::deque<Argument> arguments{};
  // The other arguments that can be wrong. `run` passes a wrong value for the one that `bad_option` names.
  std::vector<std::string> options{};
  std::string bad_option{};
  // False where a workspace that is short of the queried size may still serve another back end.
  bool needs_whole_workspace = true;
  std::function<void(const Call&)> run{};
};

// Every extent is 3 or more, and a workspace has the size that the call asked for.
Call draw_call(Dice& dice, const NvteTest& factory);

}  // namespace nvte_test
