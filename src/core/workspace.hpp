// Workspace sizes. They depend on no device, so that one query serves the CPU and every GPU.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "fuse8/context.hpp"
#include "fuse8/heads.hpp"
#include "numerics/scale_layout.hpp"

namespace fuse8 {

// The side of the square tiles in which both back ends work: the largest block of any scaling.
inline constexpr int kTile = 128;

// On CUDA, rows of tiles may overlap, and then start at least this far apart.
inline constexpr int kLeastTileStep = 96;

inline constexpr std::size_t kWorkspaceAlignment = 128;

// The workspace's first aligned byte. Every size below leaves room for the shift.
template <class T>
T* workspace_start(const Workspace& workspace) {
  const std::size_t shift = -reinterpret_cast<std::uintptr_t>(workspace.data) % kWorkspaceAlignment;
  return reinterpret_cast<T*>(static_cast<char*>(workspace.data) + shift);
}

// Column sums are taken in two steps: rows of partial sums, this many floats apart, and then their sum.
constexpr std::int64_t partial_pitch(std::int64_t cols) { return numerics::round_up(cols, 8); }

constexpr std::size_t partials_bytes(std::int64_t partial_rows, std::int64_t cols) {
  return static_cast<std::size_t>(partial_rows * partial_pitch(cols)) * sizeof(float) + kWorkspaceAlignment;
}

// dbias has one row of partial sums for each row of tiles.
constexpr std::size_t dbias_workspace_bytes(std::int64_t rows, std::int64_t cols) {
  return partials_bytes(numerics::ceil_div(rows, kLeastTileStep), cols);
}

// Norm forward on CUDA passes each row's statistics between blocks in 8 bytes, after a cache line for a
// counter.
inline constexpr std::int64_t kTicketWords = 16;
constexpr std::size_t norm_forward_workspace_bytes(std::int64_t rows) {
  return static_cast<std::size_t>(kTicketWords + rows) * sizeof(std::uint64_t) + kWorkspaceAlignment;
}

// Norm backward splits the rows into at most this many shares (one for each SM, on CUDA), and each share
// has a row of partial sums for dgamma and one for dbeta.
constexpr std::int64_t max_backward_shares(std::int64_t rows, int sm_budget) {
  constexpr int kMostSms = 192;
  return std::min<std::int64_t>(rows, sm_budget > 0 ? std::min(sm_budget, kMostSms) : kMostSms);
}
constexpr std::size_t norm_backward_workspace_bytes(std::int64_t rows, std::int64_t cols, int sm_budget) {
  return partials_bytes(2 * max_backward_shares(rows, sm_budget), cols);
}

// The backward pass of the norms of q and k splits the rows into at most this many shares, enough to fill a
// GPU. Each has a row of partial sums for every head, and two more rows round that up.
constexpr std::int64_t qk_norm_shares(const Heads& heads, std::int64_t rows) {
  return std::min(rows,
                  std::max<std::int64_t>((std::int64_t{9} << 18) / (heads.q_cols() + heads.k_cols()), 1));
}
constexpr std::size_t qk_norm_workspace_bytes(const Heads& heads, std::int64_t rows) {
  return partials_bytes(qk_norm_shares(heads, rows) * heads.groups * (heads.queries + heads.keys) + 2,
                        heads.size);
}

// Each row's loss, or the count of the rows that are not ignored.
constexpr std::size_t loss_workspace_bytes(std::int64_t rows) {
  return static_cast<std::size_t>(rows + 1) * sizeof(float) + kWorkspaceAlignment;
}

}  // namespace fuse8
