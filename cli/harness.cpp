#include "cli/harness.hpp"

#include <algorithm>
#include <exception>
#include <limits>
#include <utility>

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
Harness::Harness(Machine& machine, Formats formats, Timing timing)
    : machine_(machine),
      formats_(formats),
      timing_(timing),
      arena_(machine.info().device, timing == Timing::Device ? 6 * machine.info().method.rotation_bytes : 0),
      native_(make_native_provider(machine, Backend::Native)) {}

void Harness::load(const Case& c, Shape shape) {
  loaded_ = {.test = &c, .shape = shape, .bytes = least_bytes(c, shape, formats_)};
  // First, because the copy uses the arena too.
  if (timing_ == Timing::Device) loaded_.copy_seconds = copy_seconds(loaded_.bytes);

  Carver counter;
  carve_set(counter, c, shape, formats_);
  const std::size_t count = timing_ == Timing::Device ? set_count(counter.used()) : 1;
  Carver carver(arena_.reserve(count * counter.used()), machine_.info().device);
  sets_.clear();
  seed_ = 0;
  while (sets_.size() < count) {
    sets_.push_back(carve_set(carver, c, shape, formats_));
    fill_inputs(sets_.back());
    if (c.op == Op::NormBackward || c.op == Op::LossBackward) compute_statistics(sets_.back());
  }
  plant_outliers(c, sets_.front());
}

Result Harness::measure(Provider& provider) {
  Result result = loaded_;
  result.provider = provider.name();
  try {
    run_and_check(provider, result);
  } catch (const std::exception& error) {
    if (result.passed()) {
      result.status = Status::Refused;
      result.message = error.what();
    }
  }
  wait();
  return result;
}

void Harness::run_and_check(Provider& provider, Result& result) {
  const Case& c = *result.test;
  const BufferSet& checked = sets_.front();
  fill(checked.outputs.data, checked.outputs.bytes, kNanByte);
  // Current scaling must overwrite its amax; the others add to it.
  fill(checked.amaxes.data, checked.amaxes.bytes, c.scaling == Scaling::Current ? kHugeByte : 0);

  std::vector<Call> calls(sets_.size());
  Call& first = calls.front();
  result.first_call_seconds = wall_seconds([&] { first = provider.prepare(c, checked); });
  fill(first.workspace.data, first.workspace.bytes, kNanByte);
  wait();
  result.first_call_seconds += wall_seconds([&] {
    first.run();
    wait();
  });
  try {
    check_outputs(machine_, c, checked, first.leeway);
  } catch (const Mismatch& mismatch) {
    result.status = Status::Failed;
    result.message = mismatch.what();
  }

  if (timing_ == Timing::Host) {
    result.launches = machine_.count_launches(first.run);
    result.host_seconds = time_host(first.run);
    result.bare_launch_seconds = time_host([&] {
      for (std::size_t k = 0; k < result.launches; ++k) machine_.launch_empty_kernel();
    });
    return;
  }
  for (std::size_t k = 1; k < calls.size(); ++k) calls[k] = provider.prepare(c, sets_[k]);
  result.seconds = time_rotation(calls.size(), [&](std::size_t k) { calls[k].run(); });
}

std::size_t Harness::set_count(std::size_t set_bytes) const {
  return std::clamp(machine_.info().method.rotation_bytes / set_bytes + 1, kFewestSets, kMostSets);
}

// Whole rounds only: otherwise a set would come round early where two replays meet.
double Harness::time_rotation(std::size_t sets, const std::function<void(std::size_t)>& call) {
  const std::size_t calls = sets * std::max<std::size_t>((machine_.info().method.calls + sets / 2) / sets, 1);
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
  std::vector<double> seconds(machine_.info().device.is_cuda() ? 101 : 5);
  for (double& time : seconds) {
    time = wall_seconds(burst) / kBurst;
    wait();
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
  const std::size_t length = (bytes + 31) / 32 * 16;
  Carver counter;
  counter.take(length);
  const std::size_t stride = counter.used();
  const std::size_t sets = set_count(2 * stride);
  const std::size_t total = 2 * stride * sets;
  std::byte* const base = arena_.reserve(total);
  machine_.fill_normal(
      View(base, DType::BF16, 1, static_cast<std::int64_t>(total / 2), machine_.info().device), 0);

  double best = std::numeric_limits<double>::infinity();
  for (int variant = 0; variant < machine_.info().copy_variants; ++variant) {
    const auto copy = [&](std::size_t k) {
      machine_.copy(variant, base + (2 * k + 1) * stride, base + 2 * k * stride, length);
    };
    best = std::min(best, time_rotation(sets, copy));
  }
  copy_seconds_[bytes] = best;
  return best;
}

void Harness::fill_inputs(const BufferSet& set) {
  support::copy_bytes(set.tensors.front().scale, &kScale, sizeof kScale, machine_.info().device);
  for (const Operands& o : set.tensors) {
    for (const View* input : {&o.x, &o.grad, &o.add, &o.gamma, &o.beta, &o.cos, &o.sin}) {
      if (input->present()) machine_.fill_normal(*input, ++seed_);
    }
    if (!o.labels.present()) continue;
    std::vector<std::int64_t> labels;
    for (std::int64_t row = 0; row < o.labels.rows; ++row) labels.push_back(label_of(row, o.x.cols));
    support::copy_bytes(o.labels.data, labels.data(), labels.size() * sizeof(std::int64_t), o.labels.device);
  }
}

// The forward pass that backward follows. Its output goes where dx will.
void Harness::compute_statistics(const BufferSet& set) {
  BufferSet forward = set;
  forward.tensors.front().add = View();
  const Case& c = *loaded_.test;
  // The loss has no place there, so it takes that of its gradient.
  if (c.is_loss()) forward.tensors.front().out.rowwise = forward.tensors.front().dloss;
  native_->prepare(Case{.op = c.is_loss() ? Op::LossForward : Op::NormForward, .norm = c.norm}, forward)
      .run();
}

void Harness::fill(void* data, std::size_t bytes, int byte) {
  if (bytes != 0) fill_bytes(data, byte, bytes, machine_.info().device, {.stream = machine_.info().stream});
}

void Harness::wait() { support::synchronize(machine_.info().device); }

}  // namespace fuse8::cli
