// What every operation promises: the noop flag, repeatable bits, refusals, graph capture, threads and
// streams, the SM budget, and progress on a busy card.
#include <algorithm>
#include <future>
#include <limits>

#include "harness/busy_card.hpp"
#include "harness/chains.hpp"
#include "harness/operations.hpp"
#include "harness/target.hpp"
#include "plan/inspect.hpp"

namespace fuse8::test {
namespace {

class Promises : public OnTarget {};
FUSE8_RUN_ON(Promises, Target::Cpu, Target::Cuda);

class Graphs : public OnTarget {};
FUSE8_RUN_ON(Graphs, Target::Cuda);

class StreamOrder : public OnTarget {};
FUSE8_RUN_ON(StreamOrder, Target::Cuda);

constexpr Shape kLarge{528, 1024};  // More blocks than a few SMs hold.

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
  expect_repeatable(device(), kernel_families(), device().is_cuda() ? 1000 : 100);
}

// The flag is among the last things to be checked, so a call that began its work any earlier would show.
TEST_P(Promises, ARefusedCallWritesNothing) {
  for (const Operation& operation : every_operation()) {
    const Trace trace(operation.name);
    Arena arena(device());
    const Launch launch = operation.prepare(arena);
    const View odd = arena.input("noop", DType::Byte, {1, 8}).view().columns(1, 4);
    const Context misaligned{.noop = static_cast<const float*>(odd.data)};
    EXPECT_THROW(launch(misaligned), ArgumentError);
    arena.expect_nothing_written();
  }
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

TEST_P(Graphs, GridsKeepWithinTheSmBudget) {
  constexpr Index kMostThreadsOnAnSm = 2048;
  const Stream stream = make_stream(device());
  const int sm_count = system_info().cuda_devices.at(0).sm_count;
  for (const Operation& operation : main_operations(kLarge)) {
    const Trace trace(operation.name);
    Arena arena(device());
    const Launch launch = operation.prepare(arena);
    const auto threads = [&](int budget) {
      return count_nodes(stream, [&] { launch({.stream = stream.get(), .sm_budget = budget}); }).most_threads;
    };
    EXPECT_LE(threads(1), kMostThreadsOnAnSm);
    EXPECT_LE(threads(3), 3 * kMostThreadsOnAnSm);
    EXPECT_GT(threads(0), 3 * kMostThreadsOnAnSm);
    EXPECT_EQ(threads(sm_count), threads(0));
  }
}

#ifdef FUSE8_WITH_CUDA

class Busy : public OnTarget {};
FUSE8_RUN_ON(Busy, Target::Cuda);

// A block that waited for one that has not started would hang until the other kernel gave up.
TEST_P(Busy, EveryKernelFinishesOnTheFewSmsThatAreLeft) {
  const Stream stream = make_stream(device());
  Arena arena(device());
  std::vector<Launch> launches;
  for (const Operation& operation : main_operations(kLarge)) launches.push_back(operation.prepare(arena));
  for (const Operation& operation : every_operation()) launches.push_back(operation.prepare(arena));
  const Launch all = [&](Context context) {
    for (const Launch& launch : launches) launch(context);
    wait_for(stream);
  };
  for (const int budget : {1, 8, 0}) {
    const Trace trace("SM budget " + std::to_string(budget));
    const Context context{.stream = stream.get(), .sm_budget = budget};
    // This also loads the kernels, for which CUDA may wait for the whole device.
    const Snapshot wanted = run_afresh(arena, all, context);
    arena.restore_outputs();
    {
      const BusyCard busy(4);
      if (!busy.spinning()) GTEST_SKIP() << "kernels do not run side by side here, as under a sanitizer";
      all(context);
      EXPECT_TRUE(busy.spinning()) << "the calls waited for the other stream's kernel";
    }
    expect_same_bits(arena.snapshot(), wanted);
  }
  arena.expect_intact();
}

// Both chains use the same graphs, and the second changes their arguments before the first has run.
TEST_P(Busy, ASmallChainsGraphsNeitherWaitNorMixUpCalls) {
  for (const Recipe& recipe : every_recipe(device())) {
    const Stream stream = make_stream(device());
    Arena arena(device());
    ChainSpec spec = gated_block(recipe);
    const TestChain first(arena, spec);
    spec.tokens += 256;
    const TestChain second(arena, spec);
    const auto both = [&] {
      for (const TestChain* chain : {&first, &second}) {
        chain->forward(stream.get());
        chain->backward(stream.get());
      }
    };
    detail::set_knob("graphs", 0);
    both();
    detail::set_knob("graphs", -1);
    wait_for(stream);
    const Snapshot wanted = arena.snapshot();
    // This builds the graphs, for which CUDA may wait for the whole device.
    both();
    wait_for(stream);
    arena.restore_outputs();
    {
      const BusyCard busy(0);
      if (!busy.spinning()) GTEST_SKIP() << "kernels do not run side by side here, as under a sanitizer";
      both();
      EXPECT_TRUE(busy.spinning()) << "a call waited for the card";
    }
    wait_for(stream);
    expect_same_bits(arena.snapshot(), wanted);
    arena.expect_intact();
  }
}

#endif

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
