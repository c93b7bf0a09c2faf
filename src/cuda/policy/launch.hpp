// One kernel launch, and the plan of its prefetches (device/prefetch.cuh).
#pragma once

#include "cuda/params.hpp"
#include "cuda/policy/card.hpp"

namespace fuse8::cuda {

inline constexpr std::int64_t kMostBlocks = 0x7FFFFFFF;

// At least what the compiled kernel takes. A launch that a test observes fails if it takes more.
struct Footprint {
  int registers = 64;
  int static_shared_bytes = 2048;
};

struct Launch {
  std::int64_t blocks;  // An SM budget may cut this down: all but the row kernels loop over their work.
  int threads;
  int shared_bytes = 0;
  int thread_rows = 1;  // blockDim.y
  Footprint footprint{};
  Prefetch prefetch{};
  unsigned cluster = 1;  // The blocks of the kernel's clusters, which lie along y.
};

namespace policy {

// How the blocks of a long grid prefetch. Much beyond 3 MB, the input leaves L2 again before its turn.
struct Reach {
  // Of input, from a block's own to what it prefetches; what two blocks share counts twice. None at 0.
  int kb = 0;
  // Of the first wave. Blocks before that start while the last kernel keeps memory busy.
  int from_percent = 0;
  // Of a wave: the blocks of a short grid that prefetch their own input instead.
  int early_percent = 50;
  // The longest grid that counts as short.
  int early_waves = 2;
};

// For a grid whose blocks all start at once.
inline constexpr Prefetch kEachItsOwn{0, ~0U, 0};

// `block_bytes` are those of a block's input.
inline Prefetch prefetch(const Card& card, std::int64_t blocks, int blocks_per_sm, std::int64_t block_bytes,
                         Reach reach) {
  const std::int64_t wave = std::int64_t{blocks_per_sm} * card.sm_count;
  // In a grid of a wave or two, the first blocks prefetch their own input instead, which gains up to 0.12.
  if (blocks <= card.tuned(Knob::EarlyWaves, reach.early_waves) * wave)
    return {0, static_cast<std::uint32_t>(wave * reach.early_percent / 100), 0};
  const std::int64_t ahead = card.tuned<std::int64_t>(Knob::PrefetchKb, reach.kb) * 1024 / block_bytes;
  const std::int64_t first = wave * card.tuned(Knob::PrefetchFrom, reach.from_percent) / 100;
  if (ahead == 0 || first + ahead >= blocks) return {};
  return {static_cast<std::uint32_t>(first), static_cast<std::uint32_t>(blocks - ahead - first),
          static_cast<std::uint32_t>(ahead)};
}

// The grid of a cast that will probably be skipped: every block must start in order to learn that. If it does
// run, it divides evenly among two or three blocks on each SM.
inline std::int64_t unlikely_blocks(const Card& card) { return 6 * std::int64_t{card.sm_count}; }

inline int shift_bytes(int threads, bool is_aligned) { return is_aligned ? 0 : threads * kShiftBytes; }

}  // namespace policy
}  // namespace fuse8::cuda
