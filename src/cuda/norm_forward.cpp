// Launches norm forward.
#include "cuda/describe.hpp"
#include "cuda/engine.hpp"
#include "cuda/policy/norms.hpp"

namespace fuse8::cuda {
namespace {

using policy::NormKernel;

StatsParams to_stats(const NormForward& args, float epsilon, const policy::Forward& choice) {
  return {.x = to_in(args.x),
          .residual = to_in(args.residual),
          .sum = to_out(args.sum),
          .mu = static_cast<float*>(args.mu.data),
          .rsigma = static_cast<float*>(args.rsigma.data),
          .rows = args.x.rows,
          .cols = static_cast<int>(args.x.cols),
          .geometry = choice.geometry,
          .inverse_cols = static_cast<float>(1.0 / static_cast<double>(args.x.cols)),
          .epsilon = epsilon,
          .dtype = args.x.dtype,
          .streams = choice.streams,
          .streams_sum = choice.streams_sum};
}

SinkFormat norm_format(const NormForward& args) {
  SinkFormat format = to_format(args.z, args.x.dtype);
  format.amax_dtype = norm_amax_dtype(args.z);
  return format;
}

ConstView normalized_input(const NormForward& args) {
  return args.sum.present() ? ConstView(args.sum) : args.x;
}

void launch_rows(const policy::Forward& choice, const NormForward& args, const NormOptions& options,
                 const Context& context, const ConstView& addend = {}) {
  const Queue queue(args.x.device, context);
  const auto kernel = choice.kernel == NormKernel::FewRows
                          ? norm_few_rows_kernel(args.x.dtype)
                          : norm_rows_kernel(choice.variant, choice.hold, choice.geometry.vectors);
  queue.launch(kernel, choice.launch,
               {.stats = to_stats(args, options.epsilon, choice),
                .weights = to_weights(args.gamma, args.beta, options.gamma_mode),
                .format = norm_format(args),
                .target = to_target(args.z, {args.x.rows, args.x.cols}),
                .start = queue.start(choice.launch),
                .addend = to_in(addend),
                .is_usual = choice.is_usual});
}

void launch_tiles(const policy::Forward& choice, const NormForward& args, const NormOptions& options,
                  const Context& context) {
  const Queue queue(args.x.device, context);
  // A lone tile adds the residual itself.
  const bool is_lone = choice.kernel == NormKernel::OneTile;
  NormTilesParams params{
      .stats = to_stats(args, options.epsilon, choice),
      .tiles = {.source = {.x = to_in(is_lone ? args.x : normalized_input(args)),
                           .dtype = args.x.dtype,
                           .streams = choice.tiles_stream,
                           .weights = to_weights(args.gamma, args.beta, options.gamma_mode)},
                .format = norm_format(args),
                .target = to_target(args.z, {args.x.rows, args.x.cols}),
                .grid = choice.grid,
                .start = queue.start(choice.launch)},
      .slots = choice.lookahead.slots,
      .first_slot = choice.lookahead.first_slot,
      .lead = choice.lookahead.lead};
  if (is_lone) return queue.launch(norm_one_tile_kernel(choice.variant), choice.launch, params);

  auto* const words = workspace_start<std::uint64_t>(context.workspace);
  params.ticket = reinterpret_cast<std::uint32_t*>(words);
  params.tiles.source.published = params.published = reinterpret_cast<RowStats*>(words + kTicketWords);
  // A kernel, since a memset allows no programmatic dependent launch after it.
  const std::int64_t word_count = kTicketWords + args.x.rows;
  queue.launch(fill_ones_kernel(), {numerics::ceil_div(word_count, 1024), 256}, {words, word_count});
  const SinkKind sink = choice.variant.sink;
  const auto pick = sink == SinkKind::Fp8     ? norm_tiles_kernel<SinkKind::Fp8>
                    : sink == SinkKind::Block ? norm_tiles_kernel<SinkKind::Block>
                                              : norm_tiles_kernel<SinkKind::Floats>;
  queue.launch(pick(choice.variant, choice.geometry), choice.launch, params);
}

}  // namespace

void CudaEngine::norm(const NormForward& args, const NormOptions& options, const Context& context) const {
  // For the scale_inv and the padding.
  if (args.x.rows == 0) return quantize(Values{args.x}, args.z, {}, context, {});
  const policy::Forward choice =
      policy::norm_forward(card(args.x.device), args, options.gamma_mode, context.sm_budget);
  switch (choice.kernel) {
    case NormKernel::FewRows:
    case NormKernel::Rows:
      return launch_rows(choice, args, options, context);
    case NormKernel::OneTile:
    case NormKernel::Lookahead:
      return launch_tiles(choice, args, options, context);
    case NormKernel::TwoPasses:
      NormForward statistics = args;
      statistics.z = {};
      norm(statistics, options, context);
      quantize(
          Normalized{normalized_input(args), args.gamma, args.beta, args.mu, args.rsigma, options.gamma_mode},
          args.z, {}, context, {});
  }
}

bool CudaEngine::norm_and_add(const NormForward& args, const ConstView& addend, const NormOptions& options,
                              const Context& context) const {
  if (args.x.rows == 0 || addend.dtype != args.x.dtype) return false;
  const policy::Forward choice =
      policy::norm_forward(card(args.x.device), args, options.gamma_mode, context.sm_budget, addend);
  const bool can = choice.kernel == NormKernel::Rows && choice.variant.aligned;
  if (can) launch_rows(choice, args, options, context, addend);
  return can;
}

}  // namespace fuse8::cuda
