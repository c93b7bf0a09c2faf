// cuDNN, the choice between back ends, and what the library says about the machine.
#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>
#include <future>

#include "harness/norms.hpp"
#include "harness/target.hpp"

namespace fuse8::test {
namespace {

// Calls that every back end must serve. The list is short, as cuDNN takes up to a second for each plan.
class DenseNorm : public OnTarget {};
FUSE8_RUN_ON(DenseNorm, Target::Cpu, Target::Cuda, Target::Cudnn);

class CudnnChoice : public OnTarget {};
FUSE8_RUN_ON(CudnnChoice, Target::Cudnn);

class Backends : public OnTarget {};
FUSE8_RUN_ON(Backends, Target::Cpu, Target::Cuda);

// Too small for OpenMP, whose synchronization ThreadSanitizer cannot see.
constexpr Shape kShape{64, 256};
constexpr NormOptions kPreferCudnn{.backend = Backend::PreferCudnn};

constexpr OutputSpec plain(DType dtype, Directions directions) {
  return {.dtype = dtype, .directions = directions, .amax = std::nullopt};
}

TEST_P(DenseNorm, Forward) {
  const ForwardSpec specs[] = {
      {.shape = kShape, .z = {.directions = Directions::Rows}},
      // The same plan: a larger old amax stays, and the scalars are optional.
      {.shape = kShape, .z = {.directions = Directions::Rows, .scale = -0.71F, .amax = 1000.0F}},
      {.shape = kShape, .z = {.directions = Directions::Rows, .scale = std::nullopt, .amax = std::nullopt}},
      {.shape = {130, 1024}, .options = {.kind = Norm::Rms, .gamma_mode = GammaMode::ZeroCentered}},
      {.shape = {33, 264},
       .options = {.epsilon = 0.25F, .gamma_mode = GammaMode::ZeroCenteredRounded},
       .z = plain(DType::BF16, Directions::Both)},
      {.shape = {16, 4096},
       .options = {.kind = Norm::Rms},
       .dtype = DType::F16,
       .weights = DType::F16,
       .z = plain(DType::F16, Directions::Rows)},
      {.shape = kShape, .dtype = DType::F32, .weights = DType::F32, .z = plain(DType::F32, Directions::Rows)},
  };
  for (ForwardSpec spec : specs) {
    spec.options.backend = backend();
    check_norm(device(), spec, backend());
  }
}

TEST_P(DenseNorm, Backward) {
  const BackwardSpec specs[] = {
      {.shape = kShape},
      {.shape = {130, 1024}, .options = {.kind = Norm::Rms, .gamma_mode = GammaMode::ZeroCentered}},
      {.shape = {33, 264},
       .options = {.gamma_mode = GammaMode::ZeroCenteredRounded},
       .dtype = DType::F16,
       .weights = DType::F16,
       .dz = DType::F16},
      {.shape = {300, 768}, .dtype = DType::F32, .weights = DType::F32, .dz = DType::F32},
  };
  for (BackwardSpec spec : specs) {
    spec.options.backend = backend();
    check_norm(device(), spec, backend());
  }
}

TEST_P(DenseNorm, ThreadsShareAPlan) {
  const ForwardSpec spec{
      .shape = kShape, .options = {.backend = backend()}, .z = {.directions = Directions::Rows}};
  Arena arena(device());
  std::deque<Forward> calls;
  for (int k = 0; k < 4; ++k) calls.emplace_back(arena, spec).x->randomize(k);
  const Stream streams[] = {make_stream(device()), make_stream(device()), make_stream(device()),
                            make_stream(device())};
  std::deque<std::future<void>> threads;
  for (std::size_t k = 0; k < calls.size(); ++k) {
    threads.push_back(std::async(std::launch::async, [&calls, &streams, k] {
      for (int run = 0; run < 20; ++run) calls[k]({.stream = streams[k].get()});
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
  for (const Forward& call : calls) call.check();
  arena.expect_intact();
}

TEST_P(CudnnChoice, FollowsTheOptionThePointersAndTheFlag) {
  const ForwardSpec spec{.shape = kShape, .options = kPreferCudnn, .z = {.directions = Directions::Rows}};
  check_norm(device(), spec, Backend::Cudnn);

  Arena arena(device());
  const Forward call(arena, spec);
  EXPECT_EQ(norm_backend(call.args, {.backend = Backend::Automatic}), Backend::Native);
  EXPECT_EQ(norm_backend(call.args, {.backend = Backend::Native}), Backend::Native);
  EXPECT_EQ(norm_backend(call.args, kPreferCudnn, {.noop = arena.constant("noop", 0)}), Backend::Native);

  for (const Layout layout : {Layout{.offset = 1}, Layout{.gap = 16}}) {
    Arena placed(device(), {layout});
    const Forward fallback(placed, spec);
    EXPECT_EQ(norm_backend(fallback.args, kPreferCudnn), Backend::Native);
    fallback();
    fallback.check();
    placed.expect_intact();
  }
}

TEST_P(CudnnChoice, NullPointersAreNotInPlace) {
  Arena arena(device());
  NormForward forward = Forward(arena, {.shape = kShape, .z = {.directions = Directions::Rows}}).args;
  forward.x.data = forward.z.rowwise.data = nullptr;
  EXPECT_EQ(norm_backend(forward, kPreferCudnn), Backend::Cudnn);
  NormBackward backward = Backward(arena, {.shape = kShape}).args;
  backward.dz.data = backward.x.data = backward.dx.data = nullptr;
  EXPECT_EQ(norm_backend(backward, kPreferCudnn), Backend::Cudnn);
}

// Makes a call with the native workspace prefer cuDNN. False if that workspace is enough for cuDNN too.
template <class Call, class Spec>
bool check_short_workspace(Device device, const Spec& spec) {
  const Trace trace(describe(spec));
  Arena arena(device);
  Call call(arena, spec);
  if (norm_workspace_size(call.args, kPreferCudnn) == call.workspace.bytes) return false;
  call.spec.options.backend = Backend::Cudnn;
  EXPECT_THROW(call(), ArgumentError);
  arena.expect_nothing_written();
  call.spec.options = kPreferCudnn;
  EXPECT_EQ(norm_backend(call.args, kPreferCudnn, {.workspace = call.workspace}), Backend::Native);
  call();
  call.check();
  arena.expect_intact();
  return true;
}

// With few rows the native workspace is at its smallest.
TEST_P(CudnnChoice, AWorkspaceThatIsTooSmallForCudnnFallsBack) {
  bool tried = false;
  for (const Shape shape : {Shape{1, 256}, Shape{2, 32768}}) {
    tried |= check_short_workspace<Forward>(
        device(), ForwardSpec{.shape = shape, .z = {.directions = Directions::Rows}});
    tried |= check_short_workspace<Backward>(device(), BackwardSpec{.shape = shape});
  }
  if (!tried) GTEST_SKIP() << "this cuDNN needs no more than the native workspace";
}

void expect_unsupported(const Arena& arena, const std::string& operation, const Launch& launch) {
  try {
    launch({});
    ADD_FAILURE() << operation << " was served";
  } catch (const UnsupportedError& error) {
    EXPECT_THAT(error.what(), ::testing::MatchesRegex(operation + ": .*cuDNN.*: .+"));
  }
  arena.expect_nothing_written();
}

TEST_P(Backends, AnImpossibleCudnnRequestSaysWhy) {
  Arena arena(device());
  Forward forward(arena, {.shape = kShape, .residual = Residual::Separate});
  forward.spec.options.backend = Backend::Cudnn;
  expect_unsupported(arena, "norm_forward", forward);
  Backward backward(arena, {.shape = kShape, .accumulate = true});
  backward.spec.options.backend = Backend::Cudnn;
  expect_unsupported(arena, "norm_backward", backward);
  EXPECT_THROW(norm_backend(forward.args, forward.spec.options), UnsupportedError);
}

TEST_P(Backends, PreferCudnnFallsBack) {
  constexpr NormOptions kOptions{.gamma_mode = GammaMode::ZeroCenteredRounded,
                                 .backend = Backend::PreferCudnn};
  check_norm(device(), ForwardSpec{.shape = kShape, .options = kOptions, .residual = Residual::Separate});
  check_norm(device(), ForwardSpec{.shape = kShape, .options = kOptions, .z = {.scaling = Scaling::Block1D}});
  check_norm(device(), BackwardSpec{.shape = kShape, .options = kOptions, .accumulate = true});
}

TEST_P(Backends, WorkspaceSizesNeedNoPointers) {
  Arena arena(device());
  const Backward call(arena, {.shape = kShape});
  NormBackward args = call.args;
  for (ConstView* view : {&args.dz, &args.x, &args.mu, &args.rsigma, &args.gamma}) view->data = nullptr;
  for (View* view : {&args.dx, &args.dgamma, &args.dbeta}) view->data = nullptr;
  EXPECT_EQ(norm_workspace_size(args, {}), call.workspace.bytes);
  EXPECT_GT(Forward(arena, {.shape = {0, 8}}).workspace.bytes, 0U);
  EXPECT_GT(Backward(arena, {.shape = {0, 8}}).workspace.bytes, 0U);
}

TEST_P(Backends, KnowTheirMemory) {
  Arena arena(device(), {Layout{.offset = 1}});
  const Matrix& bytes = arena.output("bytes", DType::Byte, {1, 1001});
  EXPECT_TRUE(device_of(bytes.view().data) == device());
  EXPECT_TRUE(can_run_on(device()));
  EXPECT_FALSE(can_run_on(Device::cuda(1000)));
  EXPECT_EQ(compute_capability(device()) >= 80, device().is_cuda());
  fill_bytes(bytes.view().data, 0x5A, 1001, device(), {.noop = arena.constant("noop", 1)});
  expect_codes(bytes, {0x5A});
  arena.expect_intact();
}

TEST(System, DescribesThisMachine) {
  const SystemInfo info = system_info();
  EXPECT_FALSE(info.version.empty());
  EXPECT_GE(info.cpu_threads, 1);
  EXPECT_EQ(info.cudnn_version == 0, !info.cudnn_missing.empty());
  EXPECT_EQ(info.cuda_devices.empty(), !current_cuda_device().has_value());
  const char* forced = std::getenv("FUSE8_CPU");
  const bool baseline = forced != nullptr && std::string(forced) == "baseline";
  EXPECT_THAT(info.cpu_instructions, ::testing::MatchesRegex(baseline ? "baseline" : "avx2|baseline"));
}

}  // namespace
}  // namespace fuse8::test
