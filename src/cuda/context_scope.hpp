// Makes a device current for a while. `Driver` is CUDA's, or a test's.
#pragma once

namespace fuse8::cuda {

// It goes back to the thread's context and not to its device, which would create a context on GPU 0 for a
// thread that had none.
template <class Driver>
class ContextScope {
 public:
  explicit ContextScope(int device) : previous_(Driver::context()) {
    if (previous_ != nullptr && Driver::device() == device) return;
    Driver::set_device(device);
    // GPU 0 is what a thread with no context would get anyway.
    restores_ = previous_ != nullptr || device != 0;
  }
  ~ContextScope() {
    if (restores_) Driver::set_context(previous_);
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  void* previous_;
  bool restores_ = false;
};

}  // namespace fuse8::cuda
