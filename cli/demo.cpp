// The kernels between the GEMMs of one LayerNorm-MLP layer, forward and backward.
#include <fmt/core.h>

#include "cli/commands.hpp"
#include "cli/report.hpp"

namespace fuse8::cli {
namespace {

struct Layer {
  int64_t tokens;
  int64_t hidden;
  int64_t inner;
};

constexpr Layer kLlama8B{.tokens = 8192, .hidden = 4096, .inner = 14336};
constexpr Layer kSmall{.tokens = 1024, .hidden = 512, .inner = 1792};

struct Step {
  std::string_view title;
  std::string_view test;
  Shape shape;
};

std::array<Step, 7> steps_of(const Layer& layer) {
  return {{
      {"forward   LayerNorm to FP8", "ln_fwd_fp8_t", {layer.tokens, layer.hidden}},
      {"forward   gate and up weights to FP8", "cast_t", {2 * layer.inner, layer.hidden}},
      {"forward   SwiGLU to FP8", "swiglu_cast_t", {layer.tokens, layer.inner}},
      {"forward   down weights to FP8", "cast_t", {layer.hidden, layer.inner}},
      {"backward  gradient to FP8, and dbias", "cast_t_dbias", {layer.tokens, layer.hidden}},
      {"backward  SwiGLU gradient to FP8", "dswiglu_cast_t", {layer.tokens, layer.inner}},
      {"backward  LayerNorm, plus residual", "ln_bwd_add", {layer.tokens, layer.hidden}},
  }};
}

Row row_of(std::string_view title, const std::string& shape, const Result& result) {
  Row row{std::string(title), shape, result.passed() ? "ok" : "FAIL"};
  if (result.passed()) {
    row.push_back(fmt::format("{:.1f}", result.seconds * 1e6));
    const double rate = result.gigabytes_per_second();
    row.push_back(rate < 10 ? fmt::format("{:#.2g}", rate)
                            : fmt::format("{:.0f}", rate));  // A busy CPU is slow.
    row.push_back(fmt::format("{:.2f}", result.score()));
  }
  return row;
}

}  // namespace

int run_demo(const std::string& device) {
  const std::unique_ptr<Machine> machine = open_machine(device);
  const Layer layer = machine->device.is_cuda() ? kLlama8B : kSmall;
  fmt::print("A LayerNorm-MLP layer without its GEMMs: {} tokens, {} -> {}\n{}\n\n", layer.tokens,
             layer.hidden, layer.inner, describe(*machine, {}));
  std::fflush(stdout);

  const Provider provider = native_provider(*machine, Backend::Automatic);
  Harness harness(*machine, {}, false);
  Table table{{"step", "shape", "check", "time (us)", "GB/s", "score"}};
  Results results;
  Result total;
  for (const Step& step : steps_of(layer)) {
    harness.load({select_cases({std::string(step.test)}).front(), step.shape});
    Result& result = results.emplace_back(harness.measure(provider));
    if (!result.passed()) result.status = total.status = Status::Failed;
    table.push_back(row_of(step.title, name_of(step.shape), result));
    total.bytes += result.bytes;
    total.seconds += result.seconds;
    total.copy_seconds += result.copy_seconds;
  }
  table.push_back(row_of("total", "", total));

  fmt::print("{}\n", as_text(table));
  fmt::print(
      "Every FP8 output is written both rowwise and transposed.\n"
      "check: sampled rows and columns against FP64.\n"
      "score: the time of a plain copy of the same bytes, over the step's. 1.00 is the practical limit.\n");
  std::fflush(stdout);
  return print_failures(results) ? EXIT_FAILURE : EXIT_SUCCESS;
}

}  // namespace fuse8::cli
