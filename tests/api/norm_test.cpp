// LayerNorm and RMSNorm on the native back ends.
#include <limits>

#include "harness/norms.hpp"
#include "harness/target.hpp"

namespace fuse8::test {
namespace {

class NormForwardTest : public OnTarget {};
FUSE8_RUN_ON(NormForwardTest, Target::Cpu, Target::Cuda);

class NormBackwardTest : public OnTarget {};
FUSE8_RUN_ON(NormBackwardTest, Target::Cpu, Target::Cuda);

// Tiny, odd, the hidden sizes of common models with their neighbours, and too wide for any block's memory.
constexpr Index kWidths[] = {1,    2,    3,    8,    31,    64,    128,   129,   256,   264,
                             512,  541,  768,  1024, 1200,  2048,  2056,  3584,  4096,  4097,
                             5120, 7168, 8192, 8200, 12288, 16384, 18432, 32768, 65536, 131073};

// The first has 16-byte pitches in every dtype and direction, which on the GPU selects other kernels.
constexpr Shape kAlignedAndRagged[] = {{144, 272}, {131, 141}};
// A row for a warp, for a block and for several passes, each with and without vectors.
constexpr Shape kNarrowAndWide[] = {{37, 264}, {37, 141}, {16, 4096}, {5, 4099}, {3, 18432}, {2, 40001}};

// One for each way to spread a row over lanes: each number of vectors, for parts of a warp and for
// segments of which the last is short.
constexpr Index kEachGeometry[] = {56, 104, 168, 256, 328, 520, 1160, 2040, 2312, 2600, 4616};

constexpr OutputSpec kRowwiseF32{.dtype = DType::F32, .directions = Directions::Rows};
constexpr OutputSpec kRowwiseBf16{.dtype = DType::BF16, .directions = Directions::Rows};

Shape shape_for(Index width) { return {width <= 541 ? 131 : width <= 4096 ? 16 : 3, width}; }

TEST_P(NormForwardTest, AnyWidth) {
  for (const Index width : kWidths) {
    for (const Norm kind : kNorms) {
      for (const DType dtype : kHighPrecision) {
        ForwardSpec spec{
            .shape = shape_for(width), .options = {.kind = kind}, .dtype = dtype, .weights = dtype};
        check_norm(device(), spec);
        spec.z = {.dtype = dtype, .directions = Directions::Rows};
        check_norm(device(), spec);
      }
    }
  }
}

// The row kernel has code of its own for these. With a residual, so few rows come to it too.
TEST_P(NormForwardTest, TheUsualOutputsInEachGeometry) {
  std::vector<Index> widths(std::begin(kEachGeometry), std::end(kEachGeometry));
  widths.insert(widths.end(), {24584, 43008});  // Two steps to merge the segments, and the most of them.
  for (const Index width : widths) {
    for (const Norm kind : kNorms) {
      for (const DType dtype : {DType::BF16, DType::F16}) {
        for (const OutputSpec& z :
             {OutputSpec{.directions = Directions::Rows},
              OutputSpec{.dtype = dtype, .directions = Directions::Rows, .amax = std::nullopt},
              OutputSpec{.dtype = DType::F32, .directions = Directions::Neither}}) {
          check_norm(device(), ForwardSpec{.shape = {width < 4096 ? 37 : 2, width},
                                           .options = {.kind = kind,
                                                       .gamma_mode = kind == Norm::Rms && dtype == DType::F16
                                                                         ? GammaMode::ZeroCentered
                                                                         : GammaMode::Plain},
                                           .dtype = dtype,
                                           .weights = dtype,
                                           .z = z,
                                           .residual = Residual::Separate});
        }
      }
    }
  }
}

TEST_P(NormForwardTest, EveryOutput) {
  for (const Shape shape : kAlignedAndRagged) {
    for (const DType dtype : kHighPrecision) {
      for (const Norm kind : kNorms) {
        for (const OutputSpec& z : dtype == DType::BF16 ? every_output() : every_scaling()) {
          check_norm(device(),
                     ForwardSpec{.shape = shape, .options = {.kind = kind}, .dtype = dtype, .z = z});
        }
      }
    }
  }
}

// The statistics keep their bits, and so does z, as it equals what they give on recomputation.
TEST_P(NormForwardTest, SameBitsWhateverIsAskedFor) {
  std::vector<OutputSpec> outputs = every_output();
  outputs.push_back({.dtype = DType::F32, .directions = Directions::Neither});
  for (const Shape shape : kNarrowAndWide) {
    Snapshot wanted;
    for (const OutputSpec& z : outputs) {
      const ForwardSpec spec{.shape = shape, .z = z};
      const Trace trace(describe(spec));
      Arena arena(device());
      const Forward call(arena, spec);
      call();
      const Snapshot statistics = {call.mu->save(), call.rsigma->save()};
      if (wanted.empty()) {
        call.check();
        wanted = statistics;
      }
      expect_same_bits(statistics, wanted);
      call.check_recomputation();
      arena.expect_intact();
    }
  }
}

TEST_P(NormForwardTest, OptionalArguments) {
  const OutputSpec outputs[] = {{.dtype = DType::F32, .directions = Directions::Neither},
                                {.directions = Directions::Rows, .scale = std::nullopt, .amax = 1000.0F},
                                {.directions = Directions::Rows, .amax = std::nullopt, .scale_inv = false},
                                {.scale = std::nullopt, .amax = -1000.0F, .scale_inv = false},
                                {.dtype = DType::BF16, .directions = Directions::Rows, .amax = std::nullopt}};
  for (const Shape shape : kNarrowAndWide) {
    for (const OutputSpec& z : outputs)
      check_norm(device(), ForwardSpec{.shape = shape, .z = z, .beta = false});
  }
}

TEST_P(NormForwardTest, AnyWeightsAndGammaMode) {
  for (const Shape shape : {Shape{16, 264}, Shape{7, 141}, Shape{3, 4096}}) {
    for (const DType dtype : kHighPrecision) {
      for (const DType weights : kHighPrecision) {
        for (const GammaMode mode : kGammaModes) {
          ForwardSpec spec{
              .shape = shape, .options = {.gamma_mode = mode}, .dtype = dtype, .weights = weights};
          spec.z = {.dtype = DType::F32};
          check_norm(device(), spec);
          spec.options = {.kind = Norm::Rms, .epsilon = 0.25F, .gamma_mode = mode};
          spec.z = kRowwiseF32;
          check_norm(device(), spec);
        }
      }
    }
  }
}

TEST_P(NormForwardTest, ResidualInAnyPlace) {
  for (const Shape shape : kNarrowAndWide) {
    for (const DType dtype : kHighPrecision) {
      for (const Residual residual : {Residual::Separate, Residual::SumOverX, Residual::SumOverResidual}) {
        ForwardSpec spec{.shape = shape, .dtype = dtype, .residual = residual};
        check_norm(device(), spec);
        spec.options.kind = Norm::Rms;
        spec.z = kRowwiseBf16;
        check_norm(device(), spec);
      }
    }
  }
}

// In place, an output that takes two passes must still add the residual only once.
TEST_P(NormForwardTest, ResidualWithEveryOutput) {
  for (const Shape shape : kAlignedAndRagged) {
    for (const OutputSpec& z : every_output()) {
      check_norm(device(), ForwardSpec{.shape = shape, .z = z, .residual = Residual::SumOverX});
    }
  }
}

TEST_P(NormForwardTest, MeansFarLargerThanTheSpread) {
  for (const Shape shape : kNarrowAndWide) {
    const Distribution far{.center = 4000, .spread = 8};
    check_norm(device(), ForwardSpec{.shape = shape, .dtype = DType::F32, .z = kRowwiseF32, .x = far});
  }
}

TEST_P(NormForwardTest, NanStaysInItsRow) {
  for (const Shape shape : kNarrowAndWide) {
    for (const OutputSpec& z : {OutputSpec{}, kRowwiseBf16}) {
      const ForwardSpec spec{.shape = shape, .z = z};
      const Trace trace(describe(spec));
      Arena arena(device());
      const Forward call(arena, spec);
      call.x->set_element(1, 0, std::numeric_limits<double>::quiet_NaN());
      call();
      call.check();
    }
  }
}

TEST_P(NormForwardTest, NoRows) {
  for (OutputSpec z : every_output()) {
    z.amax = 3.0F;
    check_norm(device(), ForwardSpec{.shape = {0, 128}, .z = z});
  }
}

// Enough rows that a pipelined kernel reaches its steady state.
TEST_P(NormForwardTest, SameBitsInAnyBatch) {
  constexpr NormOptions kRms{.kind = Norm::Rms};
  constexpr OutputSpec kBlocks{.scaling = Scaling::Block1D};
  check_in_batches(device(), ForwardSpec{.shape = {131, 4096}}, {1, 3000});
  check_in_batches(device(), ForwardSpec{.shape = {131, 4096}, .options = kRms, .z = kRowwiseBf16},
                   {2, 3000});
  check_in_batches(device(), ForwardSpec{.shape = {131, 2048}, .z = kBlocks, .residual = Residual::Separate},
                   {2064});
  check_in_batches(device(), ForwardSpec{.shape = {131, 128}}, {1, 70000});
  check_in_batches(device(), ForwardSpec{.shape = {131, 128}, .options = kRms, .z = kRowwiseBf16}, {70000});
  check_in_batches(device(), ForwardSpec{.shape = {131, 541}, .dtype = DType::F32}, {3, 5000});
  check_in_batches(device(), ForwardSpec{.shape = {7, 16384}, .z = {.directions = Directions::Rows}},
                   {1, 600});
}

// On a GPU these are the kernel for few rows, the row kernel, the lookahead kernel, and the unaligned ones.
TEST_P(NormForwardTest, SameBitsInEveryKernel) {
  for (const Index width : kEachGeometry) {
    for (const DType dtype : {DType::BF16, DType::F32}) {
      ForwardSpec spec{.shape = {300, width}, .dtype = dtype, .z = kRowwiseF32};
      check_in_batches(device(), spec, {3});
      Snapshot wanted;
      for (const int way : {0, 1, 2, 3}) {
        spec.sm_budget = way % 2;
        const Trace trace(describe(spec));
        Arena arena(device(), {Layout{.offset = way / 2}});
        const Forward call(arena, spec);
        call();
        if (way == 0) wanted = arena.snapshot();
        expect_same_bits(arena.snapshot(), wanted);
      }
    }
  }
}

TEST_P(NormForwardTest, SameBitsWithAnySmBudget) {
  for (const Shape shape : {Shape{1040, 264}, Shape{777, 141}, Shape{272, 4096}, Shape{19, 18432}}) {
    for (const OutputSpec& z : {OutputSpec{}, kRowwiseBf16, OutputSpec{.scaling = Scaling::MXFP8}}) {
      Snapshot wanted;
      for (const int budget : {0, 1, 8, 10000}) {
        const ForwardSpec spec{.shape = shape, .z = z, .sm_budget = budget};
        const Trace trace(describe(spec));
        Arena arena(device());
        const Forward call(arena, spec);
        call();
        if (budget == 0) {
          call.check();
          wanted = arena.snapshot();
        } else {
          expect_same_bits(arena.snapshot(), wanted);
        }
        arena.expect_intact();
      }
    }
  }
}

TEST_P(NormForwardTest, SameBitsAtAnyOffsetAndStride) {
  const ForwardSpec specs[] = {{.shape = {48, 272}, .residual = Residual::Separate},
                               {.shape = {16, 1200}, .dtype = DType::F32, .z = {.scaling = Scaling::MXFP8}},
                               {.shape = {5, 4096}, .dtype = DType::F16, .z = kRowwiseF32},
                               {.shape = {2, 18432}, .options = {.kind = Norm::Rms}, .z = kRowwiseBf16}};
  for (const ForwardSpec& spec : specs) {
    const Trace trace(describe(spec));
    expect_same_bits_in_any_layout(device(), [&](Arena& arena) {
      const Forward call(arena, spec);
      call();
      call.check();
      return arena.snapshot();
    });
  }
}

TEST_P(NormBackwardTest, AnyWidth) {
  for (const Index width : kWidths) {
    for (const Norm kind : kNorms) {
      for (const DType dtype : kHighPrecision) {
        check_norm(device(), BackwardSpec{.shape = shape_for(width),
                                          .options = {.kind = kind},
                                          .dtype = dtype,
                                          .weights = dtype,
                                          .dz = dtype});
      }
    }
  }
}

TEST_P(NormBackwardTest, AnyDtypesAndGammaMode) {
  std::size_t turn = 0;
  for (const Shape shape : {Shape{16, 264}, Shape{7, 141}, Shape{3, 4096}}) {
    for (const DType dtype : kHighPrecision) {
      for (const DType weights : kHighPrecision) {
        for (const DType dz : kHighPrecision) {
          for (const GammaMode mode : kGammaModes) {
            const NormOptions options{.kind = kNorms[turn % 2], .gamma_mode = mode};
            const bool add = turn++ % 4 < 2;
            check_norm(device(), BackwardSpec{.shape = shape,
                                              .options = options,
                                              .dtype = dtype,
                                              .weights = weights,
                                              .dz = dz,
                                              .add = add});
          }
        }
      }
    }
  }
}

TEST_P(NormBackwardTest, AddAccumulateAbsentAndInPlace) {
  const BackwardSpec specs[] = {{.add = true},
                                {.add = true, .dx = Dx::OverAdd},
                                {.add = true, .dx = Dx::OverDz},
                                {.dx = Dx::OverDz},
                                {.dtype = DType::F32, .dz = DType::F32, .add = true, .dx = Dx::OverDz},
                                {.accumulate = true},
                                {.dgamma = false, .accumulate = true},
                                {.dbeta = false},
                                {.dgamma = false, .dbeta = false}};
  for (const Shape shape : kNarrowAndWide) {
    for (const Norm kind : kNorms) {
      for (BackwardSpec spec : specs) {
        spec.shape = shape;
        spec.options.kind = kind;
        check_norm(device(), spec);
      }
    }
  }
}

TEST_P(NormBackwardTest, MeansFarLargerThanTheSpread) {
  for (const Shape shape : kNarrowAndWide) {
    const Distribution far{.center = 4000, .spread = 8};
    check_norm(device(), BackwardSpec{.shape = shape, .dtype = DType::F32, .weights = DType::F32, .x = far});
  }
}

TEST_P(NormBackwardTest, NoRows) {
  for (const bool accumulate : {false, true}) {
    check_norm(device(), BackwardSpec{.shape = {0, 128}, .accumulate = accumulate});
  }
}

// F32 gradients, in which one lost row shows.
TEST_P(NormBackwardTest, ManyMoreRowsThanSms) {
  for (const Shape shape : {Shape{20011, 128}, Shape{3001, 541}, Shape{1201, 4096}, Shape{290, 12288}}) {
    check_norm(device(), BackwardSpec{.shape = shape, .weights = DType::F32});
  }
}

TEST_P(NormBackwardTest, SameBitsInAnyBatch) {
  check_in_batches(device(), BackwardSpec{.shape = {131, 128}}, {1, 3, 30000});
  check_in_batches(device(), BackwardSpec{.shape = {131, 541}, .dtype = DType::F32}, {1, 1000});
  check_in_batches(device(), BackwardSpec{.shape = {7, 7168}, .options = {.kind = Norm::Rms}, .add = true},
                   {1, 700});
  check_in_batches(device(), BackwardSpec{.shape = {3, 18432}}, {1, 200});
}

// On a GPU, most unaligned rows take the general kernel.
TEST_P(NormBackwardTest, SameDxInEveryKernel) {
  for (const Index width : kEachGeometry) {
    for (const DType dtype : {DType::BF16, DType::F32}) {
      Codes wanted;
      for (const int offset : {0, 1}) {
        const BackwardSpec spec{.shape = {300, width}, .dtype = dtype, .dz = dtype};
        const Trace trace(describe(spec));
        Arena arena(device(), {Layout{.offset = offset}});
        const Backward call(arena, spec);
        call();
        call.check();
        if (offset == 0) wanted = call.dx->codes();
        expect_codes(*call.dx, wanted);
      }
    }
  }
}

// The budget may change the order of the column sums, but not dx.
TEST_P(NormBackwardTest, SameDxWithAnySmBudgetAndGradients) {
  for (const Shape shape :
       {Shape{1040, 264}, Shape{777, 141}, Shape{150, 4096}, Shape{19, 18432}, Shape{9, 40001}}) {
    Codes wanted;
    for (const int budget : {0, 1, 8, 10000}) {
      const bool sums = budget != 10000;
      const BackwardSpec spec{
          .shape = shape, .weights = DType::F32, .dgamma = sums, .dbeta = sums, .sm_budget = budget};
      const Trace trace(describe(spec));
      Arena arena(device());
      const Backward call(arena, spec);
      call();
      call.check();
      if (budget == 0) {
        wanted = call.dx->codes();
      } else {
        expect_codes(*call.dx, wanted);
      }
      arena.expect_intact();
    }
  }
}

TEST_P(NormBackwardTest, SameDxAtAnyOffsetAndStride) {
  const BackwardSpec specs[] = {
      {.shape = {37, 272}, .add = true},
      {.shape = {5, 4096}, .dtype = DType::F32, .weights = DType::F32, .dz = DType::F32},
      {.shape = {2, 18432}, .options = {.kind = Norm::Rms}}};
  for (const BackwardSpec& spec : specs) {
    const Trace trace(describe(spec));
    expect_same_bits_in_any_layout(device(), [&](Arena& arena) {
      const Backward call(arena, spec);
      call();
      call.check();
      return Snapshot{call.dx->save()};
    });
  }
}

}  // namespace
}  // namespace fuse8::test
