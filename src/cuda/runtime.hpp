// The CUDA runtime, as the back end uses it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/engine.hpp"
#include "cuda/context_scope.hpp"
#include "cuda/kernels.hpp"
#include "cuda/tuning.hpp"
#include "fuse8/context.hpp"

namespace fuse8::cuda {

struct Card {
  int compute_capability;
  int sm_count;
  int shared_bytes;  // The most that one block can ask for.
};

// `device` must have passed `check_usable`.
const Card& card(Device device);
void check_usable(const char* operation, Device device);

// `shared_bytes`, unless a test pretends to have a smaller card.
int shared_limit(const Card& card);

// Where a `__device__` variable is on that device.
void* symbol_address(const void* symbol, Device device);

struct Driver {
  static void* context();  // The thread's; null if it has none.
  static int device();
  static void set_device(int index);
  static void set_context(void* context);
};

class DeviceScope : ContextScope<Driver> {
 public:
  explicit DeviceScope(Device device) : ContextScope(device.index()) {}
};

struct Shape {
  std::int64_t blocks;  // The budget may cut this down: all but the row kernels loop over their work.
  int threads;
  int shared_bytes = 0;
  int thread_rows = 1;  // blockDim.y
};

// Enqueues one call's work on its stream and device.
class Queue {
 public:
  Queue(Device device, const Context& context, const Doubt& doubt = {});

  template <class Params>
  void launch(Kernel<Params> kernel, Shape shape, const Params& params) const {
    launch(kernel.function, shape, &params);
  }

  [[nodiscard]] Start start(const tuning::Grid& grid) const {
    const bool prefetches = dependent_launch_ && !doubt_.unlikely;
    return {noop_, prefetches ? tuning::prefetch(grid, card_.sm_count) : Prefetch{}};
  }

  // For a grid whose blocks all start at once.
  [[nodiscard]] Start start_all_prefetching() const { return {noop_, {0, dependent_launch_ ? ~0U : 0U, 0}}; }

  [[nodiscard]] const numerics::GuessCheck& guess_check() const { return doubt_.check; }
  [[nodiscard]] const Card& card() const { return card_; }

 private:
  void launch(const void* kernel, Shape shape, const void* params) const;

  DeviceScope scope_;
  const Card& card_;
  void* stream_;
  const float* noop_;
  int sm_budget_;  // 0 when the grid is uncapped.
  bool dependent_launch_;
  Doubt doubt_;
};

}  // namespace fuse8::cuda
