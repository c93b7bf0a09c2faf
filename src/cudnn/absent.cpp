// Stands in for the cuDNN back end in a build without it.
#include "core/fail.hpp"
#include "cudnn/backend.hpp"

namespace fuse8::cudnn {
namespace {

constexpr const char* kReason = "fuse8 was built without cuDNN";

std::unique_ptr<Plan> refused() {
  auto result = std::make_unique<Plan>();
  result->refusal = kReason;
  return result;
}

}  // namespace

const Library& library() {
  static const Library missing{.version = 0, .missing = kReason};
  return missing;
}

const char* shape_obstacle(const NormForward&) { return kReason; }
const char* shape_obstacle(const NormBackward&) { return kReason; }
const char* pointer_obstacle(const NormForward&, const Context&) { return kReason; }
const char* pointer_obstacle(const NormBackward&, const Context&) { return kReason; }

std::unique_ptr<Plan> plan(const NormForward&, const NormOptions&, int) { return refused(); }
std::unique_ptr<Plan> plan(const NormBackward&, const NormOptions&, int) { return refused(); }

void norm(const Plan&, const NormForward&, const NormOptions&, const Context&) {
  fail<UnsupportedError>("norm_forward: {}", kReason);
}
void norm(const Plan&, const NormBackward&, const NormOptions&, const Context&) {
  fail<UnsupportedError>("norm_backward: {}", kReason);
}

}  // namespace fuse8::cudnn
