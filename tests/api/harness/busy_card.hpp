// Another stream's kernel that holds most of the current GPU. Only a build with CUDA has it.
#pragma once

#include <memory>

namespace fuse8::test {

// It spins until it is destroyed, or for ten seconds. Meanwhile use no `Matrix`: allocating or copying one
// waits for the whole device.
class BusyCard {
 public:
  // Returns when the kernel holds all but `free_sms` SMs.
  explicit BusyCard(int free_sms);
  BusyCard(const BusyCard&) = delete;
  BusyCard& operator=(const BusyCard&) = delete;
  ~BusyCard();

  // False once the time has run out.
  [[nodiscard]] bool spinning() const;

 private:
  std::shared_ptr<volatile int> flags_;
  std::shared_ptr<void> stream_;
};

}  // namespace fuse8::test
