// Holds a call's arguments against its chain's plan.
#pragma once

#include "chain/plan.hpp"
#include "ops/checker.hpp"

namespace fuse8::ops {

// A forward call has only `args.forward`.
void check_chain(Checker& check, const chain::Plan& plan, const ChainBackward& args, bool is_backward);

}  // namespace fuse8::ops
