// What every operation promises: the noop flag, repeatable bits, graph capture, threads and streams.
#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <limits>

#include "harness/norms.hpp"
#include "harness/target.hpp"

namespace fuse8::test {
namespace {

class Promises : public OnTarget {};
FUSE8_RUN_ON(Promises, Target::Cpu, Target::Cuda);

class Graphs : public OnTarget {};
FUSE8_RUN_ON(Graphs, Target::Cuda);

class StreamOrder : public OnTarget {};
FUSE8_RUN_ON(StreamOrder, Target::Cuda);

constexpr Shape kShape{272, 136};

struct Operation {
  std::string name;
  std::function<Launch(Arena&)> prepare;
};

Operation quantizing(const SourceSpec& source, const OutputSpec& output, Shape shape, bool with_dbias) {
  return {fmt::format("{} into {}, dbias {}", describe(source), describe(output), with_dbias),
          [=](Arena& arena) -> Launch {
            const TestSource made = make_source(arena, source, shape);
            const Output out = TestOutput(arena, output, made.expected.shape).get();
            if (!with_dbias)
              return [from = made.source, out](Context context) { quantize(from, out, context); };
            const TestSums dbias(arena, "dbias", {}, made.expected.shape.cols);
            return prepare_dbias(arena, made.source, out, dbias.get());
          }};
}

Operation normalizing(const ForwardSpec& spec) {
  return {describe(spec), [spec](Arena& arena) -> Launch { return Forward(arena, spec); }};
}

Operation normalizing(const BackwardSpec& spec) {
  return {describe(spec), [spec](Arena& arena) -> Launch { return Backward(arena, spec); }};
}

Launch prepare_many(Arena& arena, Scaling scaling) {
  std::vector<ConstView> inputs;
  std::vector<Output> outputs;
  for (const Shape shape : {kShape, Shape{0, 8}, Shape{3, 5}}) {
    inputs.emplace_back(arena.input("x", DType::BF16, shape).randomize(1).view());
    outputs.push_back(TestOutput(arena, {.scaling = scaling, .amax = 0.5F}, shape).get());
  }
  return [inputs, outputs](Context context) { quantize_many(inputs, outputs, context); };
}

Launch prepare_dequantize(Arena& arena) {
  const Output stored{.columnwise = arena.input("stored", DType::E4M3, {40, 24}).randomize(1).view()};
  const View out = arena.output("out", DType::BF16, {24, 40}).view();
  return [=](Context context) { dequantize(stored, out, context); };
}

Launch prepare_transpose(Arena& arena) {
  const View x = arena.input("x", DType::F32, kShape).randomize(1).view();
  const View out = arena.output("out", DType::F32, kShape.transposed()).view();
  return [=](Context context) { transpose(x, out, context); };
}

Launch prepare_transpose_dbias(Arena& arena) {
  const View x = arena.input("x", DType::E4M3, {144, 24}).randomize(1).view();
  const View out = arena.output("out", DType::E4M3, {24, 144}).view();
  const ColumnSums dbias = TestSums(arena, "dbias", {.accumulate = true}, 24).get();
  const Workspace workspace = arena.workspace(transpose_dbias_workspace_size(x, out, dbias));
  return [=](Context context) {
    context.workspace = workspace;
    transpose_dbias(x, nullptr, out, dbias, context);
  };
}

Launch prepare_swap(Arena& arena) {
  const View x = arena.input("x", DType::BF16, kShape).randomize(1).view();
  const View out = arena.output("out", DType::BF16, kShape).view();
  return [=](Context context) { swap_first_dims(x, 16, 17, out, context); };
}

Launch prepare_amax(Arena& arena) {
  const Source source = make_source(arena, {}, kShape).source;
  float* const amax = arena.output("amax", DType::F32).floats();
  return [=](Context context) { compute_amax(source, amax, context); };
}

Launch prepare_scale(Arena& arena) {
  const ScaleFromAmax args{arena.input("amax", DType::F32, {1, 9}).set({3.0}).view(),
                           arena.output("scale", DType::F32, {1, 9}).view()};
  return [=](Context context) { compute_scale(args, context); };
}

Launch prepare_update(Arena& arena) {
  const DelayedUpdate args{arena.input("history", DType::F32, {16, 9}).randomize(1).view(),
                           arena.input("scale", DType::F32, {1, 9}).set({2.0}).view(),
                           arena.output("new_history", DType::F32, {16, 9}).view(),
                           arena.output("new_scale", DType::F32, {1, 9}).view()};
  return [=](Context context) { update_delayed_scales(args, context); };
}

// Those whose blocks meet in a sum, or wait for each other.
std::vector<Operation> cooperating_operations() {
  return {quantizing({.kind = Kind::ActivationGrad}, {}, kShape, true),
          normalizing(ForwardSpec{.shape = kShape}),
          normalizing(BackwardSpec{.shape = kShape, .accumulate = true})};
}

std::vector<Operation> every_operation() {
  std::vector<Operation> all = cooperating_operations();
  for (const SourceSpec& source : every_kind()) all.push_back(quantizing(source, {}, {35, 141}, false));
  for (const Scaling scaling : {Scaling::PerTensor, Scaling::Current, Scaling::Block1D, Scaling::MXFP8}) {
    const OutputSpec output{.scaling = scaling, .amax = 0.5F};
    all.push_back(quantizing({}, output, kShape, true));
    all.push_back(normalizing(ForwardSpec{.shape = {35, 141}, .z = output, .residual = Residual::Separate}));
    all.push_back({fmt::format("quantize_many {}", name(scaling)),
                   [scaling](Arena& arena) { return prepare_many(arena, scaling); }});
  }
  for (const Shape shape : {Shape{0, 16}, Shape{5, 4096}, Shape{2, 40001}}) {
    all.push_back(quantizing({}, {}, shape, true));
    all.push_back(normalizing(ForwardSpec{.shape = shape, .z = {.directions = Directions::Rows}}));
    all.push_back(normalizing(BackwardSpec{.shape = shape}));
  }
  all.push_back({"dequantize", prepare_dequantize});
  all.push_back({"transpose", prepare_transpose});
  all.push_back({"transpose_dbias", prepare_transpose_dbias});
  all.push_back({"swap_first_dims", prepare_swap});
  all.push_back({"compute_amax", prepare_amax});
  all.push_back({"compute_scale", prepare_scale});
  all.push_back({"update_delayed_scales", prepare_update});
  return all;
}

Snapshot run_afresh(Arena& arena, const Launch& launch, Context context = {}) {
  arena.restore_outputs();
  launch(context);
  return arena.snapshot();
}

TEST_P(Promises, OnlyANoopFlagOfExactlyOneStopsACall) {
  for (const Operation& operation : every_operation()) {
    const Trace trace(operation.name);
    Arena arena(device());
    const Launch launch = operation.prepare(arena);
    launch({.noop = arena.constant("noop", 1)});
    arena.expect_no_output();
    const Snapshot wanted = run_afresh(arena, launch);
    for (const double flag : {0.0, -1.0, 1 + 0x1p-23, std::numeric_limits<double>::quiet_NaN()}) {
      expect_same_bits(run_afresh(arena, launch, {.noop = arena.constant("noop", flag)}), wanted);
    }
  }
}

void expect_repeatable(Device device, const std::vector<Operation>& operations, int runs) {
  for (const Operation& operation : operations) {
    const Trace trace(operation.name);
    Arena arena(device);
    const Launch launch = operation.prepare(arena);
    const Snapshot wanted = run_afresh(arena, launch);
    for (int run = 1; run < runs; ++run) expect_same_bits(run_afresh(arena, launch), wanted);
  }
}

TEST_P(Promises, TheSameCallGivesTheSameBits) {
  expect_repeatable(device(), every_operation(), 5);
  expect_repeatable(device(), cooperating_operations(), device().is_cuda() ? 1000 : 100);
}

// One worker's buffers and stream, for all the operations.
struct Worker {
  explicit Worker(Device device) : arena(device), stream(make_stream(device)) {
    for (const Operation& operation : every_operation()) launches.push_back(operation.prepare(arena));
  }
  void run() const {
    for (int round = 0; round < 3; ++round) {
      for (const Launch& launch : launches) launch({.stream = stream.get()});
    }
  }

  Arena arena;
  Stream stream;
  std::vector<Launch> launches;
};

// The threads go first, so that in a new process they make the first calls.
TEST_P(Promises, EightThreadsOnEightStreamsMatchOne) {
  std::deque<Worker> workers;
  for (int k = 0; k < 8; ++k) workers.emplace_back(device());
  std::deque<std::future<void>> threads;
  for (const Worker& worker : workers)
    threads.push_back(std::async(std::launch::async, &Worker::run, &worker));
  for (std::future<void>& thread : threads) thread.get();

  const Worker alone(device());
  alone.run();
  const Snapshot wanted = alone.arena.snapshot();
  for (const Worker& worker : workers) {
    expect_same_bits(worker.arena.snapshot(), wanted);
    worker.arena.expect_intact();
  }
}

// Capture comes first, so that in a new process it holds each kernel's first launch.
TEST_P(Graphs, ReplayReadsTheFlagAndTheInputsAnew) {
  const Stream stream = make_stream(device());
  for (const Operation& operation : every_operation()) {
    const Trace trace(operation.name);
    Arena arena(device());
    const Launch launch = operation.prepare(arena);
    Matrix& flag = arena.input("noop", DType::F32).set({0.0});
    const auto replay = capture(stream, [&] { launch({.stream = stream.get(), .noop = flag.floats()}); });
    arena.expect_nothing_written();

    arena.change_input();
    flag.set({1.0});
    replay();
    arena.expect_no_output();

    flag.set({0.0});
    replay();
    const Snapshot first = arena.snapshot();
    arena.restore_outputs();
    replay();
    expect_same_bits(arena.snapshot(), first);
    expect_same_bits(run_afresh(arena, launch), first);
  }
}

TEST_P(Graphs, ACallIsAtMostTwoKernelsAndAMemset) {
  const Stream stream = make_stream(device());
  for (const Operation& operation : every_operation()) {
    const Trace trace(operation.name);
    Arena arena(device());
    const Launch launch = operation.prepare(arena);
    const NodeCounts nodes = count_nodes(stream, [&] { launch({.stream = stream.get()}); });
    // Current scaling reads its source once more.
    const bool current = operation.name.find(name(Scaling::Current)) != std::string::npos;
    EXPECT_GE(nodes.kernels + nodes.memsets, 1);
    EXPECT_LE(nodes.kernels, current ? 3 : 2);
    EXPECT_LE(nodes.memsets, 1);
    EXPECT_EQ(nodes.others, 0);
  }
}

// Each call reads what the one before it wrote, and most overwrite what that one read.
std::vector<Launch> prepare_chain(Arena& arena, Index n) {
  const View a = arena.output("a", DType::BF16, {n, n}).randomize(1).view();
  const View b = arena.output("b", DType::BF16, {n, n}).view();
  const View gamma =
      arena.input("gamma", DType::BF16, {1, n}).randomize(2, {.center = 1, .spread = 1}).view();
  const View rsigma = arena.output("rsigma", DType::F32, {1, n}).view();
  const View dgamma = arena.output("dgamma", DType::F32, {1, n}).view();
  const ColumnSums dbias = TestSums(arena, "dbias", {.accumulate = true}, n).get();
  const Output fp8 =
      TestOutput(arena, {.scaling = Scaling::Current, .directions = Directions::Rows}, {n, n}).get();

  const NormOptions rms{.kind = Norm::Rms};
  const Output into_b{.rowwise = b};
  const Output turned_into_b{.columnwise = b};
  const NormForward by_rows{.x = a, .gamma = gamma, .z = into_b, .rsigma = rsigma};
  const NormForward by_tiles{.x = b, .gamma = gamma, .z = {.columnwise = a}, .rsigma = rsigma};
  const NormBackward backward{.dz = a, .x = b, .rsigma = rsigma, .gamma = gamma, .dx = a, .dgamma = dgamma};
  const Workspace workspace = arena.workspace(std::max(
      {norm_workspace_size(by_rows, rms), norm_workspace_size(by_tiles, rms),
       norm_workspace_size(backward, rms), quantize_dbias_workspace_size(Values{a}, turned_into_b, dbias)}));
  const auto scratch = [workspace](Context context) {
    context.workspace = workspace;
    return context;
  };
  const std::vector<ConstView> inputs(1, a);
  const std::vector<Output> outputs(1, into_b);
  return {[=](Context context) { norm_forward(by_rows, rms, scratch(context)); },
          [=](Context context) { transpose(b, a, context); },
          [=](Context context) {
            quantize(Activated{Activation::Silu, a}, into_b, context);
          },
          [=](Context context) { norm_forward(by_tiles, rms, scratch(context)); },
          [=](Context context) { norm_backward(backward, rms, scratch(context)); },
          [=](Context context) { quantize_dbias(Values{a}, turned_into_b, dbias, scratch(context)); },
          [=](Context context) { quantize(Values{b}, fp8, context); },
          [=](Context context) { dequantize(fp8, a, context); },
          [=](Context context) { quantize_many(inputs, outputs, context); },
          [=](Context context) { swap_first_dims(b, 16, n / 16, a, context); }};
}

// With programmatic dependent launch a kernel starts before the one before it has finished. Every block of
// the small size can start early, and the large one takes several waves.
TEST_P(StreamOrder, DependentCallsNeedNoSynchronization) {
  const Stream stream = make_stream(device());
  for (const Index n : {512, 5120}) {
    const Trace trace(describe(Shape{n, n}));
    Arena arena(device());
    const std::vector<Launch> chain = prepare_chain(arena, n);
    const auto run = [&](bool wait) {
      arena.restore_outputs();
      for (int round = 0; round < 3; ++round) {
        for (const Launch& launch : chain) {
          launch({.stream = stream.get()});
          if (wait) wait_for(stream);
        }
      }
      return arena.snapshot();
    };
    const Snapshot wanted = run(true);
    for (int attempt = 0; attempt < 3; ++attempt) expect_same_bits(run(false), wanted);
    arena.expect_intact();
  }
}

}  // namespace
}  // namespace fuse8::test
