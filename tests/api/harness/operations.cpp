#include "harness/operations.hpp"

#include <fmt/format.h>

#include "fuse8/fuse8.hpp"
#include "harness/losses.hpp"
#include "harness/rotary.hpp"

namespace fuse8::test {
namespace {

constexpr Shape kShape{272, 136};
constexpr OutputSpec kRowwise{.directions = Directions::Rows};

Operation quantizing(const SourceSpec& source, const OutputSpec& output, Shape shape, bool with_dbias) {
  return {with_dbias ? "quantize_dbias" : "quantize",
          fmt::format("{} into {}, dbias {}", describe(source), describe(output), with_dbias),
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
  return {"norm_forward", describe(spec), [spec](Arena& arena) -> Launch { return Forward(arena, spec); }};
}

Operation normalizing(const BackwardSpec& spec) {
  return {"norm_backward", describe(spec), [spec](Arena& arena) -> Launch { return Backward(arena, spec); }};
}

Operation quantizing_many(const std::vector<Shape>& shapes, Scaling scaling) {
  return {"quantize_many", fmt::format("{} tensors into {}", shapes.size(), name(scaling)),
          [shapes, scaling](Arena& arena) -> Launch {
            std::vector<ConstView> inputs;
            std::vector<Output> outputs;
            for (const Shape shape : shapes) {
              inputs.emplace_back(arena.input("x", DType::BF16, shape).randomize(1).view());
              outputs.push_back(TestOutput(arena, {.scaling = scaling, .amax = 0.5F}, shape).get());
            }
            return [inputs, outputs](Context context) { quantize_many(inputs, outputs, context); };
          }};
}

Operation moving(const char* function, Launch (*prepare)(Arena&, Shape), Shape shape) {
  return {function, function, [prepare, shape](Arena& arena) { return prepare(arena, shape); }};
}

Operation fixed(const char* function, Launch (*prepare)(Arena&)) { return {function, function, prepare}; }

Launch prepare_dequantize(Arena& arena) {
  const Output stored{.columnwise = arena.input("stored", DType::E4M3, {40, 24}).randomize(1).view()};
  const View out = arena.output("out", DType::BF16, {24, 40}).view();
  return [=](Context context) { dequantize(stored, out, context); };
}

Launch prepare_transpose(Arena& arena, Shape shape) {
  const View x = arena.input("x", DType::F32, shape).randomize(1).view();
  const View out = arena.output("out", DType::F32, shape.transposed()).view();
  return [=](Context context) { transpose(x, out, context); };
}

Launch prepare_transpose_dbias(Arena& arena, Shape shape) {
  const View x = arena.input("x", DType::E4M3, shape).randomize(1).view();
  const View out = arena.output("out", DType::E4M3, shape.transposed()).view();
  const ColumnSums dbias = TestSums(arena, "dbias", {.accumulate = true}, shape.cols).get();
  const Workspace workspace = arena.workspace(transpose_dbias_workspace_size(x, out, dbias));
  return [=](Context context) {
    context.workspace = workspace;
    transpose_dbias(x, nullptr, out, dbias, context);
  };
}

Launch prepare_swap(Arena& arena, Shape shape) {
  const View x = arena.input("x", DType::BF16, shape).randomize(1).view();
  const View out = arena.output("out", DType::BF16, shape).view();
  return [=](Context context) { swap_first_dims(x, 16, x.rows / 16, out, context); };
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

constexpr RotarySpec kRotary{{.heads = {32, 4, 2, 2}, .width = 32, .norm = NormSpan::Head}, 272, 136};

Launch prepare_rotary(Arena& arena) { return TestRotary(arena, kRotary).forward().launch; }
Launch prepare_qk_norm(Arena& arena) { return TestRotary(arena, kRotary).norm_backward().launch; }
Launch prepare_loss(Arena& arena) { return TestLoss(arena, DType::BF16, kShape).forward(); }

Launch prepare_loss_gradient(Arena& arena) {
  const TestLoss loss(arena, DType::BF16, kShape);
  loss.log_sum_exp.set({20});
  return loss.backward();
}

}  // namespace

std::vector<Operation> main_operations(Shape shape) {
  return {quantizing({.kind = Kind::ActivationGrad}, {}, shape, true),
          quantizing({}, {.scaling = Scaling::MXFP8}, shape, false),
          quantizing_many({shape, Shape{3, 5}}, Scaling::PerTensor),
          normalizing(ForwardSpec{.shape = shape}),
          normalizing(ForwardSpec{.shape = shape, .z = kRowwise}),
          normalizing(BackwardSpec{.shape = shape, .accumulate = true}),
          normalizing(BackwardSpec{.shape = {shape.rows, shape.cols + 1}, .weights = DType::F32}),
          moving("transpose", prepare_transpose, shape),
          moving("transpose_dbias", prepare_transpose_dbias, shape),
          moving("swap_first_dims", prepare_swap, shape)};
}

std::vector<Operation> kernel_families() {
  std::vector<Operation> all = main_operations(kShape);
  all.push_back(fixed("rotary_forward", prepare_rotary));
  all.push_back(fixed("qk_norm_backward", prepare_qk_norm));
  all.push_back(fixed("cross_entropy_forward", prepare_loss));
  all.push_back(fixed("cross_entropy_backward", prepare_loss_gradient));
  // F32 sums, in which another order of summation shows.
  for (const Shape shape : {Shape{24, 2048}, Shape{3, 18432}, Shape{3, 28801}}) {
    all.push_back(normalizing(BackwardSpec{.shape = shape, .weights = DType::F32}));
  }
  return all;
}

std::vector<Operation> every_operation() {
  std::vector<Operation> all = kernel_families();
  for (const SourceSpec& source : every_kind()) all.push_back(quantizing(source, {}, {35, 141}, false));
  for (const Scaling scaling : {Scaling::PerTensor, Scaling::Current, Scaling::Block1D, Scaling::MXFP8}) {
    const OutputSpec output{.scaling = scaling, .amax = 0.5F};
    all.push_back(quantizing({}, output, kShape, true));
    all.push_back(normalizing(ForwardSpec{.shape = {35, 141}, .z = output, .residual = Residual::Separate}));
    all.push_back(quantizing_many({kShape, Shape{0, 8}, Shape{3, 5}}, scaling));
  }
  all.push_back(quantizing_many(std::vector<Shape>(33, Shape{3, 8}), Scaling::PerTensor));
  for (const Shape shape : {Shape{0, 16}, Shape{5, 4096}, Shape{2, 40001}}) {
    all.push_back(quantizing({}, {}, shape, true));
    all.push_back(normalizing(ForwardSpec{.shape = shape, .z = kRowwise}));
    all.push_back(normalizing(BackwardSpec{.shape = shape}));
  }
  for (const Shape shape : {Shape{37, 64}, Shape{37, 141}, Shape{2, 18432}}) {
    all.push_back(normalizing(ForwardSpec{.shape = shape, .z = kRowwise}));
  }
  all.push_back(fixed("dequantize", prepare_dequantize));
  all.push_back(fixed("compute_amax", prepare_amax));
  all.push_back(fixed("compute_scale", prepare_scale));
  all.push_back(fixed("update_delayed_scales", prepare_update));
  return all;
}

}  // namespace fuse8::test
