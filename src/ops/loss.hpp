// What the operations of cross-entropy share with a chain's steps.
#pragma once

#include "core/engine.hpp"
#include "ops/checker.hpp"

namespace fuse8::ops {

void check_loss_options(const Checker& check, const LossOptions& options, std::int64_t classes);
// It reads them if they are on the CPU, so the view must have been checked.
void check_labels(const Checker& check, const ConstView& labels, std::int64_t classes,
                  const LossOptions& options);

// For checked arguments, and a workspace of `loss_workspace_bytes`.
void run_loss(const Engine& engine, const LossForward& args, const LossOptions& options,
              const Context& context);
void run_loss(const Engine& engine, const LossBackward& args, const LossOptions& options,
              const Context& context);

}  // namespace fuse8::ops
