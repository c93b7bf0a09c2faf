#include "nvte/ops/switches.hpp"

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "core/fail.hpp"
#include "nvte/errors.hpp"
#include "nvte/library.hpp"
#include "transformer_engine/normalization.h"

namespace fuse8::nvte {
namespace {

class Switch {
 public:
  constexpr explicit Switch(const char* variable) : variable_(variable) {}

  bool on() {
    if (state_.load() == State::Unread) {
      // A setter that ran in the meantime wins.
      State unread = State::Unread;
      state_.compare_exchange_strong(unread, from_environment());
    }
    return state_.load() == State::On;
  }

  // A host library gets the setting too, for the calls that are passed on.
  void set(const char* function, bool enable) {
    guarded(function, [&] {
      if (void* host = route(function, false, host_setter_)) reinterpret_cast<void (*)(bool)>(host)(enable);
      state_.store(enable ? State::On : State::Off);
    });
  }

 private:
  enum class State : std::uint8_t { Unread, Off, On };

  [[nodiscard]] State from_environment() const {
    const char* value = std::getenv(variable_);
    const std::string_view text = value == nullptr ? "" : value;
    if (text.empty() || text == "0") return State::Off;
    if (text == "1") return State::On;
    fail("the environment variable {} is '{}'; it needs to be 0, 1 or empty", variable_, text);
  }

  const char* variable_;
  std::atomic<State> state_{State::Unread};
  std::atomic<void*> host_setter_{nullptr};
};

Switch cudnn_forward("NVTE_NORM_FWD_USE_CUDNN");
Switch cudnn_backward("NVTE_NORM_BWD_USE_CUDNN");
Switch gamma_in_weight_dtype("NVTE_ZERO_CENTERED_GAMMA_IN_WTYPE");

// The rounding follows the route that TransformerEngine would take, whichever back end serves the call here.
NormOptions options_for(bool cudnn_switch, bool routed_to_cudnn, bool zero_centered_gamma) {
  const bool rounded = gamma_in_weight_dtype.on() && routed_to_cudnn;
  NormOptions options;
  options.backend = cudnn_switch ? Backend::PreferCudnn : Backend::Automatic;
  if (zero_centered_gamma)
    options.gamma_mode = rounded ? GammaMode::ZeroCenteredRounded : GammaMode::ZeroCentered;
  return options;
}

}  // namespace

NormOptions forward_options(bool zero_centered_gamma, bool mxfp8_output) {
  const bool cudnn = cudnn_forward.on();
  return options_for(cudnn, cudnn || mxfp8_output, zero_centered_gamma);
}

NormOptions backward_options(bool zero_centered_gamma) {
  const bool cudnn = cudnn_backward.on();
  return options_for(cudnn, cudnn, zero_centered_gamma);
}

extern "C" {

void nvte_enable_cudnn_norm_fwd(bool enable) { cudnn_forward.set(__func__, enable); }
void nvte_enable_cudnn_norm_bwd(bool enable) { cudnn_backward.set(__func__, enable); }
void nvte_enable_zero_centered_gamma_in_weight_dtype(bool enable) {
  gamma_in_weight_dtype.set(__func__, enable);
}

}  // extern "C"
}  // namespace fuse8::nvte
