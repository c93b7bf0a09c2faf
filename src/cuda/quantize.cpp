// Launches the tile engine.
#include "core/sources.hpp"
#include "cuda/describe.hpp"
#include "cuda/engine.hpp"

namespace fuse8::cuda {
namespace {

// Each overload fills in what its source reads, and says whether all of that is aligned.
bool describe(const Values& s, SourceParams& out) {
  out.x = to_in(s.x);
  return aligned(s.x);
}

bool describe_activation(Activation f, const ConstView& x, const ConstView& grad, const ConstView& b,
                         SourceParams& out) {
  out.f = f;
  out.x = to_in(x);
  out.grad = to_in(grad);
  out.b = to_in(b);
  return all_aligned(x, grad, b);
}
bool describe(const Activated& s, SourceParams& out) { return describe_activation(s.f, s.x, {}, {}, out); }
bool describe(const ActivationGrad& s, SourceParams& out) {
  return describe_activation(s.f, s.x, s.grad, {}, out);
}
bool describe(const Gated& s, SourceParams& out) { return describe_activation(s.f, s.a, {}, s.b, out); }
bool describe(const GatedGrad& s, SourceParams& out) {
  return describe_activation(s.f, s.a, s.grad, s.b, out);
}

bool describe(const Normalized& s, SourceParams& out) {
  out.x = to_in(s.x);
  out.weights = to_weights(s.gamma, s.beta, s.gamma_mode);
  out.mu = static_cast<const float*>(s.mu.data);
  out.rsigma = static_cast<const float*>(s.rsigma.data);
  return all_aligned(s.x, s.gamma, s.beta);
}

bool describe(const Dequantized& s, SourceParams& out) {
  out.x = to_in(s.data);
  out.scale_inv = to_matrix(s.scale_inv);
  out.layout = {s.scaling, numerics::is_mx(s.scaling) ? s.direction : Direction::Rowwise, s.swizzled};
  return aligned(s.data);
}

bool describe(const RotaryGrad& s, SourceParams& out) {
  out.x = to_in(s.dq);
  out.b = to_in(s.dk);
  out.grad = to_in(s.dv);
  out.turning = to_turning(s.heads, s.rotation);
  return all_aligned(s.dq, s.dk, s.dv) && aligned(s.heads, s.rotation);
}

// Returns the number of rows of tiles.
template <class SourceType>
std::int64_t launch_tiles(const Queue& queue, const SourceType& source, const Output& out, float* partials) {
  const Source whole = source;
  const ConstView& input = leading_view(whole);
  constexpr bool kTwoHalves = std::is_same_v<SourceType, GatedGrad>;
  SourceParams inputs{.dtype = input.dtype};
  const bool is_aligned =
      describe(source, inputs) && aligned(out) && !(kTwoHalves && staged_size(out, true) == 4);
  const bool both_halves = kTwoHalves && takes_both_halves(is_aligned, sink_of(out));
  const numerics::Extent matrix = both_halves ? numerics::Extent{input.rows, input.cols} : extent_of(whole);

  // Column sums are grouped by tile, so their tiles must not depend on any pointer.
  const bool could_be_aligned = partials != nullptr ? input.cols % kVec == 0 : is_aligned;
  TileGrid grid = to_grid(matrix, tile_step(out, input.dtype, could_be_aligned));
  grid.pair_halves = kTwoHalves && !both_halves;
  grid.backwards = out.scaling == Scaling::FromAmax;
  // A second pass makes way for what the first has left in L2, unless two tiles read the same place. In a
  // single pass that would cost up to 0.1.
  const bool second_pass = out.scaling == Scaling::FromAmax || std::is_same_v<SourceType, Normalized>;
  inputs.streams = second_pass && has_data(out) && !grid.pair_halves && grid.step == kTile;
  const Variant variant{input.dtype, is_aligned, sink_of(out), numerics::set_of(inputs.f)};
  const int matrices = std::is_same_v<SourceType, RotaryGrad>
                           ? 1
                           : 1 + (inputs.grad.data != nullptr ? 1 : 0) + (inputs.b.data != nullptr ? 1 : 0);
  TileParams params{
      .source = inputs,
      .format = to_format(out, scale_cap_dtype(whole)),
      .target = to_target(out, matrix),
      .grid = grid,
      .partials = partials,
      .start = queue.start({tile_count_of(grid), both_halves ? 2 : 3, matrices * tile_bytes(input.dtype),
                            tuning::tile_reach(variant, matrices)}),
      .check = queue.guess_check()};
  params.format.intermediate = intermediate_dtype(whole, out.scaling);
  if (std::is_same_v<SourceType, Normalized>) params.format.amax_dtype = norm_amax_dtype(out);

  const auto kernel = tile_kernel<SourceType>(variant);
  const int staged = (both_halves ? 2 : 1) * staged_size(out, is_aligned);
  queue.launch(kernel, tile_shape(tile_count_of(grid), staged, is_aligned), params);
  return matrix.rows > 0 ? grid.down : 0;
}

// Calls `visit` with each matrix of a source whose value depends on nothing but the elements at its place.
template <class SourceType, class Visit>
bool visit_elementwise(SourceType& s, Visit&& visit) {
  if constexpr (std::is_same_v<SourceType, Normalized> || std::is_same_v<SourceType, GatedGrad> ||
                std::is_same_v<SourceType, RotaryGrad>) {
    return false;
  } else {
    if constexpr (requires { s.x; }) visit(s.x);
    if constexpr (requires { s.grad; }) visit(s.grad);
    if constexpr (requires { s.a; }) (visit(s.a), visit(s.b));
    if constexpr (requires { s.data; }) {
      visit(s.data);
      return !numerics::is_blockwise(s.scaling);
    }
    return true;
  }
}

// A vector, a few long rows or an odd pitch would leave tiles mostly empty or unaligned. Where only the order
// of the elements matters, they are taken as rows of one tile's width instead, and a short last row. False if
// not.
template <class SourceType>
bool launch_flat(const Queue& queue, SourceType source, const Output& out) {
  const auto [rows, cols] = extent_of(source);
  const bool wasteful =
      rows * cols > std::int64_t{kTile} * kTile && (rows < kTile || cols < kTile || cols % kVec != 0);
  if (!wasteful || out.columnwise.present() || numerics::is_blockwise(out.scaling)) return false;
  bool dense = true;
  const auto check = [&](const ConstView& view) {
    dense = dense && (view.rows <= 1 || view.row_stride == view.cols);
  };
  check(out.rowwise);
  if (!visit_elementwise(source, check) || !dense) return false;

  const std::int64_t total = rows * cols;
  // The last row takes a second kernel, which neither pass of current scaling has to spare.
  if (total % kTile != 0 && (!has_data(out) || out.scaling == Scaling::FromAmax)) return false;
  const auto launch_part = [&](std::int64_t first, std::int64_t part_rows, std::int64_t part_cols) {
    const auto cut = [&](auto& view) {
      if (view.present()) view = {view.columns(first, 0).data, view.dtype, part_rows, part_cols, view.device};
    };
    SourceType part = source;
    Output part_out = out;
    visit_elementwise(part, cut);
    cut(part_out.rowwise);
    launch_tiles(queue, part, part_out, nullptr);
  };
  launch_part(0, total / kTile, kTile);
  if (total % kTile != 0) launch_part(total - total % kTile, 1, total % kTile);
  return true;
}

template <int kCapacity>
void launch_list(const Queue& queue, std::span<const ConstView> inputs, std::span<const Output> outputs) {
  const Output& leading = leading_output(outputs);
  ListParams<kCapacity> params{.dtype = inputs[0].dtype,
                               .format = to_format(leading, inputs[0].dtype),
                               .count = static_cast<int>(inputs.size()),
                               .check = queue.guess_check()};
  bool all_are_aligned = true;
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    const ConstView& x = inputs[k];
    const TileGrid grid = to_grid({x.rows, x.cols}, tile_step(outputs[k], x.dtype, aligned(x)));
    params.tensors[k] = {static_cast<const char*>(x.data), pitch_of(x),
                         to_target(outputs[k], {x.rows, x.cols}), grid.step};
    // An empty tensor has one tile, however wide it is.
    params.first_tile[k + 1] = params.first_tile[k] + grid.down * grid.across.value;
    all_are_aligned = all_are_aligned && (x.rows == 0 || (aligned(x) && aligned(outputs[k])));
  }
  int staged = 0;
  for (const Output& out : outputs) staged = std::max(staged, staged_size(out, all_are_aligned));
  params.start = queue.start(
      {params.first_tile[inputs.size()], 4, tile_bytes(params.dtype), tuning::list_reach(all_are_aligned)});
  const auto kernel = list_kernel<kCapacity>({params.dtype, all_are_aligned, sink_of(leading)});
  queue.launch(kernel, tile_shape(params.first_tile[inputs.size()], staged, all_are_aligned), params);
}

}  // namespace

void CudaEngine::quantize(const Source& source, const Output& out, const ColumnSums& dbias,
                          const Context& context, const Doubt& doubt) const {
  const Queue queue(leading_view(source).device, context, doubt);
  float* partials = dbias.out.present() ? workspace_start<float>(context.workspace) : nullptr;
  std::visit(
      [&](const auto& s) {
        if (partials == nullptr && launch_flat(queue, s, out)) return;
        finish_dbias(queue, dbias, launch_tiles(queue, s, out, partials), nullptr, context);
      },
      source);
}

void CudaEngine::quantize_many(std::span<const ConstView> inputs, std::span<const Output> outputs,
                               const Context& context, const Doubt& doubt) const {
  const Queue queue(inputs[0].device, context, doubt);
  for (std::size_t first = 0; first < inputs.size(); first += kLongList) {
    const std::size_t count = std::min<std::size_t>(kLongList, inputs.size() - first);
    const auto launch = count <= kShortList ? launch_list<kShortList> : launch_list<kLongList>;
    launch(queue, inputs.subspan(first, count), outputs.subspan(first, count));
  }
}

}  // namespace fuse8::cuda
