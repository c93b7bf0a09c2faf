// Kernel arguments and launch geometry: all that host code and kernels have to agree on.
#pragma once

#include <cstdint>

#include "core/workspace.hpp"
#include "fuse8/recipe.hpp"
#include "fuse8/source.hpp"

namespace fuse8::cuda {

// Every kernel works on vectors of 8 neighbouring elements of a row.
inline constexpr int kVec = 8;

// How soon L2 may drop the lines that an access touches.
enum class Evict : std::uint8_t { Normal, First, Last };

// Pitches are in bytes. Null `data` means that the matrix is left out.
struct In {
  const char* data;
  std::int64_t pitch;
  const char* end;  // Just past the last element: wide loads of unaligned rows must stop short of it.
};

struct Out {
  char* data;
  std::int64_t pitch;
};

struct ScaleMatrix {
  void* data;
  std::int32_t rows;
  std::int32_t cols;
};

struct Weights {
  In gamma;
  In beta;
  DType dtype;
  GammaMode mode;
};

// ---- The tile engine

inline constexpr int kTileThreads = 256;

// What the tensors of one launch share.
struct SinkFormat {
  DType dtype;
  Scaling scaling;
  bool swizzled;
  DType intermediate;  // Values pass through this dtype before a block scaling.
  DType amax_dtype;    // The amax passes through this one.
  Evict evict;
  ScaleRule rule;
  float cap;
};

struct SinkTarget {
  std::int64_t rows;
  std::int64_t cols;
  Out rowwise;
  Out columnwise;
  const float* scale;
  float* amax;
  ScaleMatrix scale_inv[2];  // By Direction.
};

// A matrix with no elements still has one tile, which writes its scale_inv and padding.
struct TileGrid {
  std::uint32_t down;
  std::uint32_t across;
  std::uint32_t band;  // Tiles run down bands of this many tile rows, then across.
  bool pair_halves;    // Alternate between the left and right half, which read the same inputs.
};

// One row's statistics as the lookahead kernel publishes them. All ones means "not yet": arithmetic never
// gives that NaN.
struct alignas(8) RowStats {
  float mu;
  float rsigma;
};

// Each source reads the fields that it knows.
struct SourceParams {
  In x;  // Or a gate's activated half.
  In b;
  In grad;
  DType dtype;
  Activation f;
  Evict evict;
  Weights weights;
  const float* mu;
  const float* rsigma;
  const RowStats* published;
  bool x_is_published;  // Other blocks of this launch write x, before its statistics.
  ScaleMatrix scale_inv;
  numerics::ScaleLayout layout;
};

struct TileParams {
  SourceParams source;
  SinkFormat format;
  SinkTarget target;
  TileGrid grid;
  float* partials;
  const float* noop;
};

template <int kCapacity>
struct ListParams {
  struct Tensor {
    const char* x;
    std::int64_t pitch;
    SinkTarget target;
  };
  DType dtype;
  Evict evict;
  SinkFormat format;
  int count;
  const float* noop;
  std::uint32_t first_tile[kCapacity + 1];
  Tensor tensors[kCapacity];
};

// A launch pays for the size of its arguments, so short lists have kernels of their own.
inline constexpr int kShortList = 32;
inline constexpr int kLongList = 256;
static_assert(sizeof(ListParams<kLongList>) <= 32764, "the limit on a kernel's arguments");

struct TransposeParams {
  In x;
  Out out;
  std::int64_t rows;
  std::int64_t cols;
  DType dtype;
  Evict load_evict;
  Evict store_evict;
  TileGrid grid;
  float* partials;
  const float* noop;
};

// ---- The row engine

// A row of at most this many vectors gives each thread one, and a thread then takes several rows at once.
inline constexpr int kNarrowVectors = 32;

struct StatsParams {
  In x;
  In residual;
  Out sum;
  float* mu;  // Null for RMSNorm.
  float* rsigma;
  std::int64_t rows;
  int cols;
  int team_size;  // Threads for each row. With the width, it fixes the order of summation.
  float epsilon;
  DType dtype;
  Evict evict;
};

struct NormRowsParams {
  StatsParams stats;
  In normalized;  // x, or the sum if there is one.
  Weights weights;
  SinkFormat format;
  SinkTarget target;
  const float* noop;
};

struct NormTilesParams {
  StatsParams stats;
  TileParams tiles;
  RowStats* published;
  std::uint32_t* ticket;  // Starts at all ones, like `published`.
  std::uint32_t lead;     // Tiles by which the statistics run ahead; at least a tile row less one.
};

inline constexpr int kStagedThreads = 512;
inline constexpr int kGeneralThreads = 1024;
// Vectors of x, and of dz, that a thread of the staged backward kernel holds in registers.
constexpr int staged_vectors(DType dtype) { return dtype == DType::F32 ? 2 : 4; }

struct NormBackwardParams {
  In x;
  In dz;
  In add;
  Out dx;
  const float* mu;
  const float* rsigma;
  Weights weights;
  float* partials[2];  // dgamma and dbeta, a row for each block. Either may be null in the staged kernel.
  std::int64_t rows;
  int cols;
  int team_size;
  DType x_dtype;
  DType dz_dtype;
  DType add_dtype;
  Evict load_evict;
  Evict store_evict;
  bool sums_in_shared;  // General kernel: otherwise it has one team, which adds into `partials`.
  const float* noop;
};

// ---- The rest

inline constexpr int kReduceThreads = 256;

struct ReduceParams {
  struct Plane {
    const float* partials;
    void* out;
    DType dtype;
  };
  Plane planes[2];
  int plane_count;
  int lanes_across;  // A power of two; each lane takes four columns, and the other lanes split the rows.
  bool accumulate;
  std::int64_t rows;
  std::int64_t cols;
  const float* factor;
  const float* noop;
};

inline constexpr int kSwapThreads = 256;
inline constexpr int kSwapUnitsPerThread = 4;

struct SwapParams {
  In x;
  Out out;
  std::int64_t first;
  std::int64_t second;
  std::int64_t units_per_row;
  const float* noop;
};

struct FillParams {
  std::uint64_t* data;
  std::int64_t count;
};

struct ResetParams {
  float* amaxes[kLongList];
  int count;
  const float* noop;
};

struct ScaleParams {
  ScaleFromAmax args;
  const float* noop;
};

inline constexpr int kHistoryColumns = 8;
inline constexpr int kHistoryRows = 128;

struct HistoryParams {
  DelayedUpdate args;
  float target;
  const float* noop;
};

struct FinishParams {
  SinkTarget target;
  const float* found_amax;
};

}  // namespace fuse8::cuda
