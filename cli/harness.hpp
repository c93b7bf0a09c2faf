// Sets up, checks and times one case at one shape. docs/performance.md has the method.
#pragma once

#include <map>

#include "cli/provider.hpp"

namespace fuse8::cli {

enum class Status : std::uint8_t {
  Passed,
  Refused,  // The call threw.
  Failed,   // Its outputs are wrong, or it threw and had no right to.
};

// One implementation on one cell. A time that was not measured is 0.
struct Result : Cell {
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

class Harness {
 public:
  // It times replays of a graph beside a copy, or for the host's time eager calls beside empty launches.
  Harness(Machine& machine, Formats formats, bool times_host);

  // Lays out and fills the buffers that the next measurements share.
  void load(const Cell& cell);
  // Refusals and wrong outputs end up in the result. It throws only when the device is no longer usable.
  Result measure(const Provider& provider);

 private:
  [[nodiscard]] std::size_t set_count(std::size_t set_bytes) const;
  double time_rotation(std::size_t sets, const std::function<void(std::size_t)>& call);
  double time_host(const Work& call);
  double copy_seconds(std::size_t bytes);
  void fill_inputs(const Problem& problem, std::uint32_t& seed);
  void run_and_check(const Provider& provider, Result& result);

  Machine& machine_;
  Formats formats_;
  bool times_host_;
  Pool arena_;
  Pool scratch_;
  std::map<std::size_t, double> copy_seconds_;
  Result loaded_;  // What all results of the loaded cell share.
  std::vector<Problem> sets_;
};

}  // namespace fuse8::cli
