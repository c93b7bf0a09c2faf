// The launch choices of rotary embedding, the loss, the column reduction and a chain's small kernels.
#pragma once

#include "cuda/chain_kernels.hpp"
#include "cuda/loss_kernels.hpp"
#include "cuda/policy/call.hpp"
#include "cuda/policy/launch.hpp"
#include "cuda/rotary_kernels.hpp"

namespace fuse8::cuda::policy {

struct Rotary {
  int lane_bits;  // These as in RotaryParams.
  std::array<int, numerics::kParts> first_run;
  int runs;
  std::int64_t shares;
  Launch launch;
};
Rotary rotary(const RotaryForward& args);
Rotary qk_norm_backward(const Card& card, const QkNormBackward& args);

Launch row_losses(const ConstView& logits);
Launch total_loss();
Launch loss_gradient(const ConstView& logits, bool is_aligned);

struct Reduction {
  int across_bits;  // These as in ReduceParams.
  std::uint32_t groups;
  Launch launch;
};
Reduction reduction(const Card& card, numerics::Extent partials, int planes);

// As many blocks as the card holds at once. They loop over the pieces.
Launch pieces(const Card& card, numerics::Extent matrix);

// Whether a chain's pass with so many multiplications launches its kernels in graphs.
bool batches_launches(const Card& card, double multiplications);

}  // namespace fuse8::cuda::policy
