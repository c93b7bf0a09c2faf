// Launch choices for cards that are not here. No memory is touched, so the views point nowhere.
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "cuda/policy/groups.hpp"
#include "cuda/policy/norms.hpp"
#include "cuda/policy/others.hpp"
#include "cuda/policy/tiles.hpp"

namespace fuse8::cuda {
namespace {

using Index = std::int64_t;
using policy::NormKernel;

struct NamedCard {
  const char* name;
  Card card;
};

constexpr Card kH100{90, 132, 227 * 1024, 3352};
constexpr NamedCard kCards[] = {{"sm_80_A100", {80, 108, 163 * 1024, 2039}},
                                {"sm_89_L4", {89, 58, 99 * 1024, 300}},
                                {"sm_90_H100", kH100},
                                {"sm_90_H200", {90, 132, 227 * 1024, 4814}},
                                {"sm_90_slice", {90, 16, 227 * 1024, 419}},
                                {"sm_100_B200", {100, 148, 227 * 1024, 8000}},
                                {"sm_120_RTX_PRO_6000", {120, 188, 99 * 1024, 1792}}};

constexpr DType kInputs[] = {DType::BF16, DType::F32};
constexpr Index kRowCounts[] = {1, 200, 1100, 8200, Index{1} << 20};

// Every whole number of vectors up to the widest rows that any kernel holds, odd widths, and some far wider.
std::vector<Index> widths(Index step = 8) {
  std::vector<Index> all{1, 3, 65536, 1 << 20};
  for (Index width = 8; width <= 33024; width += width < 2048 ? 8 : step)
    all.insert(all.end(), {width, width + 1});
  return all;
}

View matrix(DType dtype, Index rows, Index cols) {
  alignas(256) static char nowhere;
  return {&nowhere, dtype, rows, cols, Device::cuda(0)};
}

// One of each kind of sink, with and without transposed data.
std::vector<Output> outputs(Index rows, Index cols) {
  std::vector<Output> all{{}};
  for (const auto& [dtype, scaling] : {std::pair{DType::E4M3, Scaling::PerTensor},
                                       {DType::BF16, Scaling::PerTensor},
                                       {DType::F32, Scaling::PerTensor},
                                       {DType::E4M3, Scaling::Block1D}}) {
    all.push_back({.rowwise = matrix(dtype, rows, cols), .scaling = scaling});
    all.push_back(
        {.rowwise = matrix(dtype, rows, cols), .columnwise = matrix(dtype, cols, rows), .scaling = scaling});
  }
  return all;
}

NormForward forward(DType dtype, Index rows, Index cols, const Output& z, bool residual = false) {
  const View x = matrix(dtype, rows, cols), other = residual ? x : View{};
  return {.x = x, .gamma = matrix(dtype, 1, cols), .z = z, .residual = other, .sum = other};
}

NormBackward backward(DType dtype, Index rows, Index cols, bool centered = true, bool add = false) {
  const View x = matrix(dtype, rows, cols);
  return {.dz = x,
          .x = x,
          .mu = centered ? matrix(DType::F32, 1, rows) : View{},
          .gamma = matrix(dtype, 1, cols),
          .add = add ? x : View{},
          .dx = x};
}

// The limits that all these cards share. A quarter of an SM has 16K registers, for whole warps.
::testing::AssertionResult fits(const Card& card, const Launch& launch) {
  const int threads = launch.threads * launch.thread_rows;
  const Index registers =
      numerics::ceil_div(threads, 128) * 32 * numerics::round_up(launch.footprint.registers, 8);
  const int shared = launch.shared_bytes + launch.footprint.static_shared_bytes;
  const Prefetch& plan = launch.prefetch;
  const bool stays_inside = plan.ahead == 0 || Index{plan.first} + plan.count + plan.ahead <= launch.blocks;
  if (launch.blocks >= 1 && launch.blocks <= 0x7FFFFFFF && threads >= 32 && threads <= 1024 &&
      threads % 32 == 0 && registers <= 16384 && launch.shared_bytes >= 0 && shared <= card.shared_bytes &&
      stays_inside) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure()
         << launch.blocks << " blocks of " << threads << " threads, with " << launch.footprint.registers
         << " registers and " << shared << " bytes of shared memory, prefetching " << plan.ahead << " ahead";
}

class Policy : public ::testing::TestWithParam<NamedCard> {
 protected:
  static const Card& card() { return GetParam().card; }

  template <class Check>
  static void for_each_matrix(Index step, Check check) {
    for (const DType dtype : kInputs) {
      for (const Index cols : widths(step)) {
        for (const Index rows : kRowCounts) {
          check(dtype, rows, cols);
          ASSERT_FALSE(HasFailure()) << rows << " x " << cols << " of " << size_of(dtype) << " bytes";
        }
      }
    }
  }
};
INSTANTIATE_TEST_SUITE_P(Cards, Policy, ::testing::ValuesIn(kCards),
                         [](const auto& param) { return std::string(param.param.name); });

void check_forward(const Card& card, NormForward args, int sm_budget) {
  policy::Forward choice = policy::norm_forward(card, args, GammaMode::Plain, sm_budget);
  if (choice.kernel == NormKernel::TwoPasses) {
    args.z = {};
    choice = policy::norm_forward(card, args, GammaMode::Plain, sm_budget);
  }
  ASSERT_NE(choice.kernel, NormKernel::TwoPasses);
  ASSERT_TRUE(fits(card, choice.launch));
  const RowGeometry& geometry = choice.geometry;
  ASSERT_GE(Index{geometry.segment_cols()} * geometry.segments.value, args.x.cols);
  ASSERT_LE(geometry.vectors, kMostVectors);
  // A graph of launches opts in to more only for the arguments that it was built with.
  ASSERT_TRUE(choice.kernel != NormKernel::Rows || choice.launch.shared_bytes + 2048 <= 48 * 1024);
  if (choice.kernel != NormKernel::Lookahead) return;
  const int slots = choice.lookahead.slots;
  ASSERT_TRUE(slots > 0 && slots <= kMostSlots && slots * geometry.lanes % 32 == 0) << slots;
  ASSERT_GE(choice.lookahead.lead, choice.grid.across.value) << "a tile would wait for a later ticket";
}

TEST_P(Policy, NormForwardFits) {
  for_each_matrix(248, [](DType dtype, Index rows, Index cols) {
    for (const Output& z : outputs(rows, cols)) {
      for (const bool residual : {false, true}) {
        for (const int sm_budget : {0, 8})
          check_forward(card(), forward(dtype, rows, cols, z, residual), sm_budget);
      }
    }
  });
}

TEST_P(Policy, NormBackwardFits) {
  for_each_matrix(8, [](DType dtype, Index rows, Index cols) {
    for (const int flags : {0, 1, 2, 3}) {
      const policy::Backward choice =
          policy::norm_backward(card(), backward(dtype, rows, cols, flags % 2 == 0, flags >= 2), 0);
      const Launch& launch = choice.launch;
      ASSERT_TRUE(fits(card(), launch));
      ASSERT_LE(launch.blocks, max_backward_shares(rows, 0)) << "the workspace has a row for each";
      ASSERT_TRUE(launch.threads <= 32 || launch.thread_rows <= 15) << "each team needs a named barrier";
      ASSERT_TRUE(!choice.staging || Index{launch.threads} * choice.held * kVec >= cols);
      ASSERT_TRUE(choice.staging != wide_staging(dtype) || choice.held == choice.staging->vectors);
      ASSERT_TRUE(fits(card(), policy::reduction(card(), {launch.blocks, cols}, 2).launch));
    }
  });
}

TEST_P(Policy, TilesFit) {
  for_each_matrix(4088, [](DType dtype, Index rows, Index cols) {
    const View x = matrix(dtype, rows, cols);
    for (const Source& source : {Source(Values{x}), Source(GatedGrad{Activation::Silu, x, x, x})}) {
      for (const Output& out : outputs(rows, extent_of(source).cols)) {
        for (const bool has_sums : {false, true})
          ASSERT_TRUE(fits(card(), policy::tiles(card(), source, out, has_sums).launch));
      }
    }
    const std::vector<Output> list = outputs(rows, cols);
    const std::vector<ConstView> inputs(2, x);
    for (const Output& out : list)
      ASSERT_TRUE(fits(card(), policy::list(card(), inputs, std::vector{out, list[0]}).launch));
    for (const DType stored : {DType::E4M3, dtype}) {
      ASSERT_TRUE(fits(
          card(),
          policy::transpose(card(), matrix(stored, rows, cols), matrix(stored, cols, rows), false).launch));
    }
  });
}

TEST_P(Policy, GroupsFit) {
  for_each_matrix(4088, [](DType dtype, Index tokens, Index cols) {
    for (const auto& [experts, top_k] : {std::pair{1, 1}, {Groups::kMost, 8}}) {
      const Routing routing{tokens, top_k, experts};
      const Index rows = routing.rows();
      const View x = matrix(dtype, tokens, cols), padded = matrix(dtype, rows, cols);
      const RoutedActivation activation{.x = matrix(dtype, rows, 2 * cols)};
      std::vector launches{policy::route(routing).launch, policy::combine({padded, x}).launch};
      for (const Output& out : outputs(rows, cols)) {
        launches.insert(launches.end(), {policy::group_tiles(card(), Values{x}, {rows, cols}, out).launch,
                                         policy::stack_tiles(card(), padded, 128, out).launch,
                                         policy::routed_tiles(card(), Gathered{x}, routing, out).launch,
                                         policy::routed_tiles(card(), activation, routing, out).launch});
      }
      for (const Output& out : outputs(rows, 2 * cols))
        launches.push_back(
            policy::routed_tiles(card(), RoutedActivationGrad{activation, padded}, routing, out).launch);
      for (const Launch& launch : launches) ASSERT_TRUE(fits(card(), launch));
    }
  });
}

TEST_P(Policy, LossesAndPiecesFit) {
  for_each_matrix(4088, [](DType dtype, Index rows, Index cols) {
    const View x = matrix(dtype, rows, cols);
    for (const Launch& launch :
         {policy::row_losses(x), policy::total_loss(), policy::loss_gradient(x, cols % 8 == 0),
          policy::pieces(card(), {rows, cols})}) {
      ASSERT_TRUE(fits(card(), launch));
    }
  });
}

TEST_P(Policy, RotaryFits) {
  for (int size = 2; size <= numerics::kWidestHead; size += 2) {
    for (const int count : {1, 5, 16, 128}) {
      for (const NormSpan span : {NormSpan::Head, NormSpan::AllHeads}) {
        const Heads heads{size, count, count, count};
        if (span == NormSpan::AllHeads &&
            count * std::bit_ceil(std::max<unsigned>(size, 16)) > numerics::kWidestSpan)
          continue;
        const View x = matrix(DType::BF16, 8192, heads.cols());
        ASSERT_TRUE(fits(card(), policy::rotary({.heads = heads, .norm = {span}, .x = x, .v = x}).launch))
            << count << " x " << size;
        ASSERT_TRUE(
            fits(card(), policy::qk_norm_backward(card(), {.heads = heads, .norm = {span}, .x = x}).launch))
            << count << " x " << size;
      }
    }
  }
}

// These fix the order of a row's sums.
TEST_P(Policy, ARowIsSplitByItsWidthAndDtypeAlone) {
  for_each_matrix(248, [](DType dtype, Index rows, Index cols) {
    const RowGeometry usual =
        policy::norm_forward(kH100, forward(dtype, 1, cols, {}), GammaMode::Plain, 0).geometry;
    for (const Output& z : outputs(rows, cols)) {
      const RowGeometry own =
          policy::norm_forward(card(), forward(dtype, rows, cols, z, true), GammaMode::Plain, 8).geometry;
      ASSERT_TRUE(own.lanes == usual.lanes && own.vectors == usual.vectors &&
                  own.segments.value == usual.segments.value);
    }
    const policy::Backward one = policy::norm_backward(kH100, backward(dtype, 1, cols), 0);
    const policy::Backward many = policy::norm_backward(card(), backward(dtype, rows, cols, false, true), 8);
    ASSERT_TRUE(one.held == many.held && one.launch.threads == many.launch.threads);
  });
}

TEST(RowGeometry, LeavesUnderAQuarterOfItsRoomEmpty) {
  for (Index cols = 136; cols <= 32768; cols += 8) {
    const RowGeometry geometry =
        policy::norm_forward(kH100, forward(DType::BF16, 1, cols, {}), GammaMode::Plain, 0).geometry;
    ASSERT_GT(4 * cols, Index{3} * geometry.segment_cols() * geometry.segments.value) << cols;
  }
}

TEST(FastMemory, GetsMoreBytesInFlight) {
  constexpr Card kH200{90, 132, 227 * 1024, 4814};
  const auto threads = [](const Card& card) {
    const Launch launch = policy::norm_backward(card, backward(DType::BF16, 8192, 4096), 0).launch;
    return launch.threads * launch.thread_rows;
  };
  EXPECT_GT(threads(kH200), threads(kH100));
}

TEST(Batches, AreForSmallChainsWithGemms) {
  EXPECT_TRUE(policy::batches_launches(kH100, 256.0 * 2 * 512 * 2048));
  EXPECT_FALSE(policy::batches_launches(kH100, 8192.0 * 1024 * 1024));
  EXPECT_FALSE(policy::batches_launches(kH100, 0));
}

}  // namespace
}  // namespace fuse8::cuda
