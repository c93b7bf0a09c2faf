// Chooses the back end of a validated call, and fetches its plan.
#pragma once

#include <memory>
#include <utility>

#include "core/chain_engine.hpp"
#include "core/engine.hpp"
#include "cudnn/backend.hpp"

namespace fuse8::plan {

const Engine& native_engine(const char* operation, Device device);
const ChainEngine& chain_engine(const char* operation, Device device);

class Route {
 public:
  Route(const Engine& engine, std::shared_ptr<const NormPlan> plan, Backend backend)
      : engine_(&engine), plan_(std::move(plan)), backend_(backend) {}

  [[nodiscard]] const Engine& engine() const { return *engine_; }
  [[nodiscard]] Backend backend() const { return backend_; }
  [[nodiscard]] std::size_t cudnn_workspace_bytes() const {
    return backend_ == Backend::Cudnn ? cudnn_plan().workspace_bytes : 0;
  }

  template <class Args>
  void run(const Args& args, const NormOptions& options, const Context& context) const {
    if (backend_ == Backend::Cudnn) {
      cudnn::norm(cudnn_plan(), args, options, context);
    } else {
      engine_->norm(*plan_, args, options, context);
    }
  }

  // For a native plan. See `Engine::norm_and_add`.
  [[nodiscard]] bool run_and_add(const NormForward& args, const ConstView& addend, const NormOptions& options,
                                 const Context& context) const {
    return engine_->norm_and_add(*plan_, args, addend, options, context);
  }

 private:
  [[nodiscard]] const cudnn::Plan& cudnn_plan() const { return static_cast<const cudnn::Plan&>(*plan_); }

  const Engine* engine_;
  std::shared_ptr<const NormPlan> plan_;
  Backend backend_;
};

// Both exist for NormForward and NormBackward, and throw when `Backend::Cudnn` cannot be had.
template <class Args>
Route select(const char* operation, const Args& args, const NormOptions& options, const Context& context);

// What cuDNN needs if it could serve these shapes, whatever the pointers turn out to be; otherwise 0.
template <class Args>
std::size_t cudnn_workspace_bytes(const char* operation, const Args& args, const NormOptions& options,
                                  int sm_budget);

}  // namespace fuse8::plan
