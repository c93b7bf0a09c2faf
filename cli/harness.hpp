// Sets up, checks and times one case at one shape. docs/performance.md has the method.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "cli/provider.hpp"
#include "cli/result.hpp"

namespace fuse8::cli {

enum class Timing : std::uint8_t {
  Device,  // Replays of a graph, beside a copy.
  Host,    // Eager calls, beside empty launches.
};

class Harness {
 public:
  Harness(Machine& machine, Formats formats, Timing timing);

  // Lays out and fills the buffers that the next measurements share.
  void load(const Case& c, Shape shape);

  // Refusals and wrong outputs end up in the result. It throws only when the device is no longer usable.
  Result measure(Provider& provider);

 private:
  [[nodiscard]] std::size_t set_count(std::size_t set_bytes) const;
  // The median time of one call, over replays that take the sets in turn.
  double time_rotation(std::size_t sets, const std::function<void(std::size_t)>& call);
  double time_host(const Work& call);
  double copy_seconds(std::size_t bytes);
  void fill_inputs(const BufferSet& set);
  void compute_statistics(const BufferSet& set);
  void fill(void* data, std::size_t bytes, int byte);
  void wait();
  void run_and_check(Provider& provider, Result& result);

  Machine& machine_;
  Formats formats_;
  Timing timing_;
  Pool arena_;
  std::unique_ptr<Provider> native_;
  std::map<std::size_t, double> copy_seconds_;
  std::uint32_t seed_ = 0;

  Result loaded_;  // What all results of the loaded case share.
  std::vector<BufferSet> sets_;
};

}  // namespace fuse8::cli
