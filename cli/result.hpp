#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "cli/cases.hpp"
#include "cli/machine.hpp"

namespace fuse8::cli {

enum class Status : std::uint8_t {
  Passed,
  Refused,  // The call threw.
  Failed,   // Its outputs are wrong, or it threw and had no right to.
};

// One implementation on one case and shape. A time that was not measured is 0.
struct Result {
  const Case* test = nullptr;
  Shape shape{};
  std::string provider{};
  std::string setting{};  // The knobs of a sweep.
  bool peer = false;

  Status status = Status::Passed;
  std::string message{};

  std::size_t bytes = 0;
  double seconds = 0;
  double copy_seconds = 0;

  double first_call_seconds = 0;  // Wall time, from the workspace query to the end of the work.
  double host_seconds = 0;
  double bare_launch_seconds = 0;  // The host time of `launches` empty kernels.
  std::size_t launches = 0;

  [[nodiscard]] bool passed() const { return status == Status::Passed; }
  [[nodiscard]] double score() const { return copy_seconds / seconds; }
  [[nodiscard]] double gigabytes_per_second() const { return static_cast<double>(bytes) / seconds * 1e-9; }
  [[nodiscard]] const std::string& variant() const { return setting.empty() ? provider : setting; }
};

struct Run {
  MachineInfo machine{};
  Formats formats{};
  bool width_sweep = false;
  std::vector<Result> results{};
};

}  // namespace fuse8::cli
