// The cuDNN back end, for the norms. The arguments have been validated and are on a CUDA device.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "core/engine.hpp"

namespace fuse8::cudnn {

struct Library {
  std::size_t version = 0;  // 0 when cuDNN is missing.
  std::string missing;      // Why, when it is.
};

// Loads cuDNN on first use. It never throws.
const Library& library();

// A graph for one exact shape, or the reason why there is none.
class Plan {
 public:
  virtual ~Plan() = default;

  std::string refusal;  // Empty when cuDNN can serve the call.
  std::size_t workspace_bytes = 0;
};

// What rules a call out before any graph is tried, or null. The first form looks at no pointer's value, so
// that a workspace query can use it; the second looks at alignment, aliasing, optional pointers and the flag.
const char* shape_obstacle(const NormForward& args);
const char* shape_obstacle(const NormBackward& args);
const char* pointer_obstacle(const NormForward& args, const Context& context);
const char* pointer_obstacle(const NormBackward& args, const Context& context);

// For calls with no shape obstacle. A plan depends on the device, the extents, the dtypes, which views are
// present, the scaling, `swizzled`, the kind, the gamma mode and the SM budget: never on epsilon or a
// pointer. A failure of the device is thrown as a DeviceError, and is no refusal.
std::unique_ptr<Plan> plan(const NormForward& args, const NormOptions& options, int sm_budget);
std::unique_ptr<Plan> plan(const NormBackward& args, const NormOptions& options, int sm_budget);

// For plans with no refusal. Safe from many threads at once, on one plan too.
void norm(const Plan& plan, const NormForward& args, const NormOptions& options, const Context& context);
void norm(const Plan& plan, const NormBackward& args, const NormOptions& options, const Context& context);

}  // namespace fuse8::cudnn
