// Cross-entropy in FP64. It shares no code with the library.
#pragma once

#include "fuse8/loss.hpp"
#include "support/dense.hpp"

namespace fuse8::reference {

struct LossResults {
  Dense loss;
  Dense dlogits;
};

// `dloss` is like the loss.
LossResults cross_entropy(const Dense& logits, const Dense& labels, const LossOptions& options,
                          const Dense& dloss);

}  // namespace fuse8::reference
