// The launch choices of the norms.
#pragma once

#include "cuda/policy/call.hpp"
#include "cuda/policy/launch.hpp"
#include "fuse8/norm.hpp"

namespace fuse8::cuda::policy {

enum class NormKernel : std::uint8_t {
  FewRows,
  Rows,
  OneTile,
  Lookahead,
  TwoPasses,  // A call for the statistics alone, and then the tile engine.
};

// The lookahead kernel's fields, as in NormTilesParams.
struct Lookahead {
  int slots = 0;
  int first_slot = 0;
  std::uint32_t lead = 0;
};

struct Forward {
  NormKernel kernel;
  Variant variant;
  RowGeometry geometry;
  RowHold hold;
  bool streams;  // As in StatsParams.
  bool streams_sum;
  bool is_usual;  // As in NormRowsParams.
  Launch launch{};
  TileGrid grid{};
  bool tiles_stream = false;  // As in SourceParams.
  Lookahead lookahead{};
};

// Only the row kernel can take an `addend`, and only if `variant.aligned`.
Forward norm_forward(const Card& card, const NormForward& args, GammaMode gamma_mode, int sm_budget,
                     const ConstView& addend = {});

struct Backward {
  Variant variant;
  std::optional<Staging> staging;  // None for the general kernel.
  int held;                        // These as in NormBackwardParams.
  bool streams;
  bool sums_in_shared;
  Launch launch;
};

Backward norm_backward(const Card& card, const NormBackward& args, int sm_budget);

}  // namespace fuse8::cuda::policy
