// The engine itself, and its operations on scales.
#include "cuda/engine.hpp"

#include "cuda/backend.hpp"
#include "cuda/describe.hpp"

namespace fuse8::cuda {

const Engine& engine(const char* operation, Device device) {
  static const CudaEngine instance;
  check_usable(operation, device);
  return instance;
}

void CudaEngine::reset_amax(std::span<float* const> amaxes, Device device, const Context& context) const {
  if (amaxes.size() == 1 && context.noop == nullptr) {
    cuda::fill_bytes(amaxes[0], 0, sizeof(float), device, context);
    return;
  }
  const Queue queue(device, context);
  for (std::size_t first = 0; first < amaxes.size(); first += kLongList) {
    const auto part = amaxes.subspan(first, std::min<std::size_t>(kLongList, amaxes.size() - first));
    ResetParams params{.amaxes = {}, .count = static_cast<int>(part.size()), .noop = context.noop};
    std::ranges::copy(part, params.amaxes);
    queue.launch(reset_amax_kernel(), {1, kLongList}, params);
  }
}

void CudaEngine::compute_scale(const ScaleFromAmax& args, const Context& context) const {
  constexpr int kThreads = 128;
  Queue(args.amax.device, context)
      .launch(compute_scale_kernel(), {numerics::ceil_div(args.amax.cols, kThreads), kThreads},
              {args, context.noop});
}

void CudaEngine::update_delayed_scales(const DelayedUpdate& args, float target,
                                       const Context& context) const {
  const Launch shape{numerics::ceil_div(args.history.cols, kHistoryColumns), kHistoryColumns * kHistoryRows};
  Queue(args.history.device, context).launch(history_kernel(), shape, {args, target, context.noop});
}

void finish_per_tensor(const Output& out, const float* found_amax, Device device, const Context& context) {
  Queue(device, context).launch(finish_kernel(), {1, 1}, {to_target(out, {}), found_amax});
}

}  // namespace fuse8::cuda
