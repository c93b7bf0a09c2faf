#include "cli/harness.hpp"

#include <algorithm>
#include <limits>

#include "cli/check.hpp"
#include "fuse8/system.hpp"

namespace fuse8::cli {
namespace {

constexpr std::size_t kFewestSets = 3;
// On a GPU this binds below 3 MB a set, where the launch takes most of the time, and the cache stays warm.
constexpr std::size_t kMostSets = 128;

constexpr int kNanByte = 0xFF;   // In every format.
constexpr int kHugeByte = 0x7F;  // As a float, 3e38.

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

}  // namespace

// The arena starts at a size that holds three sets of any default cell.
Harness::Harness(Machine& machine, Formats formats, bool times_host)
    : machine_(machine),
      formats_(formats),
      times_host_(times_host),
      arena_(machine.device, times_host ? 0 : 6 * machine.method.rotation_bytes),
      scratch_(machine.device, kFirstWorkspaceBytes) {}

void Harness::load(const Cell& cell) {
  const Problem counted(*cell.test, cell.shape, formats_);
  loaded_ = {cell};
  loaded_.bytes = counted.least_bytes();
  // First, because the copy uses the arena too.
  if (!times_host_) loaded_.copy_seconds = copy_seconds(loaded_.bytes);

  const std::size_t count = times_host_ ? 1 : set_count(counted.used);
  std::byte* const base = arena_.reserve(count * counted.used);
  std::uint32_t seed = 0;
  sets_.clear();
  for (std::size_t k = 0; k < count; ++k)
    fill_inputs(
        sets_.emplace_back(*cell.test, cell.shape, formats_, base + k * counted.used, machine_.device), seed);
  plant_outliers(sets_.front());
}

Result Harness::measure(const Provider& provider) {
  Result result = loaded_;
  result.provider = provider.name;
  result.peer = provider.is_peer;
  try {
    run_and_check(provider, result);
  } catch (const std::exception& error) {
    if (result.passed()) std::tie(result.status, result.message) = std::pair{Status::Refused, error.what()};
  }
  support::synchronize(machine_.device);
  return result;
}

void Harness::run_and_check(const Provider& provider, Result& result) {
  const Problem& checked = sets_.front();
  const auto fill = [&](Workspace region, int byte) {
    if (region.data != nullptr && region.bytes != 0)
      fill_bytes(region.data, byte, region.bytes, machine_.device, {.stream = machine_.stream});
  };
  for (const View& view : checked.results) fill({view.data, bytes_of(view)}, kNanByte);
  // Current scaling must overwrite its amax; the others add to it.
  for (const Operands& o : checked.tensors)
    fill({o.out.amax, sizeof(float)}, o.out.scale == nullptr ? kHugeByte : 0);

  std::vector<Call> calls(sets_.size());
  Call& first = calls.front();
  result.first_call_seconds = wall_seconds([&] { first = provider.prepare(checked); });
  fill(first.workspace, kNanByte);
  support::synchronize(machine_.device);
  result.first_call_seconds += wall_seconds([&] {
    first.run();
    support::synchronize(machine_.device);
  });
  try {
    check_outputs(machine_, checked, first.rounds_twice);
  } catch (const Mismatch& mismatch) {
    std::tie(result.status, result.message) = std::pair{Status::Failed, mismatch.what()};
  }

  if (times_host_) {
    result.launches = machine_.count_launches(first.run);
    result.host_seconds = time_host(first.run);
    result.bare_launch_seconds = time_host([&] {
      for (std::size_t k = 0; k < result.launches; ++k) machine_.launch_empty_kernel();
    });
    return;
  }
  for (std::size_t k = 1; k < calls.size(); ++k) calls[k] = provider.prepare(sets_[k]);
  result.seconds = time_rotation(calls.size(), [&](std::size_t k) { calls[k].run(); });
}

std::size_t Harness::set_count(std::size_t set_bytes) const {
  return std::clamp(machine_.method.rotation_bytes / set_bytes + 1, kFewestSets, kMostSets);
}

// The median time of one call. Whole rounds only: otherwise a set would come round early where two replays
// meet.
double Harness::time_rotation(std::size_t sets, const std::function<void(std::size_t)>& call) {
  const std::size_t calls = sets * std::max<std::size_t>((machine_.method.calls + sets / 2) / sets, 1);
  const Work replay = [&] {
    for (std::size_t k = 0; k < calls; ++k) call(k % sets);
  };
  return median(machine_.replay(replay)) / static_cast<double>(calls);
}

// Short bursts with a wait in between, so that a full queue never holds the host up.
double Harness::time_host(const Work& call) {
  constexpr int kBurst = 16;
  const Work burst = [&] {
    for (int k = 0; k < kBurst; ++k) call();
  };
  std::vector<double> seconds(machine_.device.is_cuda() ? 101 : 5);
  for (double& time : seconds) {
    time = wall_seconds(burst) / kBurst;
    support::synchronize(machine_.device);
  }
  return median(std::move(seconds));
}

double Harness::copy_seconds(std::size_t bytes) {
  // Within 1% the time is proportional to the size, which spares a width sweep most of its copies.
  const auto known = copy_seconds_.lower_bound(bytes - bytes / 100);
  if (known != copy_seconds_.end() && known->first <= bytes + bytes / 100) {
    return known->second * static_cast<double>(bytes) / static_cast<double>(known->first);
  }

  // Half the traffic is read and half is written.
  const std::size_t length = (bytes + 31) / 32 * 16, stride = (length + 255) / 256 * 256;
  const std::size_t sets = set_count(2 * stride);
  const std::size_t total = 2 * stride * sets;
  std::byte* const base = arena_.reserve(total);
  machine_.fill_normal(View(base, DType::BF16, 1, static_cast<int64_t>(total / 2), machine_.device), 0);

  double best = std::numeric_limits<double>::infinity();
  for (int variant = 0; variant < machine_.method.copy_variants; ++variant) {
    const auto copy = [&](std::size_t k) {
      machine_.copy(variant, base + (2 * k + 1) * stride, base + 2 * k * stride, length);
    };
    best = std::min(best, time_rotation(sets, copy));
  }
  copy_seconds_[bytes] = best;
  return best;
}

void Harness::fill_inputs(const Problem& problem, std::uint32_t& seed) {
  for (const View& input : problem.inputs) machine_.fill_normal(input, ++seed);
  support::copy_bytes(problem.scale, &kScale, sizeof kScale, machine_.device);
  if (!problem.prepare) return;
  const Operation rest = problem.prepare();
  rest.run({machine_.stream, {scratch_.reserve(rest.workspace_bytes), rest.workspace_bytes}});
}

}  // namespace fuse8::cli
