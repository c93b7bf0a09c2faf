// Random calls of every operation, checked against FP64 between guard bytes. harness/draws.hpp says how to
// choose the draws.
#include <fmt/format.h>

#include <optional>

#include "harness/random_specs.hpp"
#include "harness/recipes.hpp"
#include "harness/target.hpp"
#include "harness/transposes.hpp"
#include "plan/inspect.hpp"

namespace fuse8::test {
namespace {

class Property : public OnTarget {};
FUSE8_RUN_ON(Property, Target::Cpu, Target::Cuda);

constexpr DType kDtypes[] = {DType::F32, DType::F16, DType::BF16, DType::E4M3, DType::E5M2, DType::Byte};

struct Draw {
  Dice& dice;
  Arena& arena;
  bool aligned;
  Specials specials;
  Context context;
};

void cast_from(const Draw& draw, const SourceSpec& spec) {
  const Trace trace(describe(spec));
  const TestSource source = make_source(draw.arena, spec, draw_shape(draw.dice, draw.aligned));
  if (draw.dice.one_in(12)) {
    const Trace call("compute_amax of " + describe(source.expected.shape));
    constexpr OutputSpec kOverwrittenAmax{
        .dtype = DType::F32, .scaling = Scaling::Current, .directions = Directions::Neither, .amax = 1e9F};
    const TestOutput out(draw.arena, kOverwrittenAmax, source.expected.shape);
    compute_amax(source.source, out.get().amax, draw.context);
    out.check(source.expected);
    draw.arena.expect_intact();
    return;
  }
  const OutputSpec output = draw_output(draw.dice);
  std::optional<SumsSpec> dbias;
  if (draw.dice.one_in(3)) dbias = draw_sums(draw.dice);
  check_quantize(draw.arena, source, output, dbias, draw.context);
}

void any_source(const Draw& draw) { cast_from(draw, draw_source(draw.dice)); }

void plain_cast(const Draw& draw) { cast_from(draw, {.dtype = draw.dice.pick(kHighPrecision)}); }

// Lists of more than 32 tensors take another kernel, and those of more than 256 a second launch.
void many(const Draw& draw) {
  Dice& dice = draw.dice;
  Index count = dice.between(1, 4);
  if (dice.one_in(12)) count = dice.one_in(12) ? dice.between(255, 259) : dice.between(31, 35);
  std::vector<Shape> shapes;
  shapes.reserve(count);
  for (Index k = 0; k < count; ++k) {
    const Shape tiny{dice.between(0, 9), dice.between(1, 5) * (draw.aligned ? 8 : 3)};
    shapes.push_back(dice.between(1, count) <= 2 ? draw_shape(dice, draw.aligned) : tiny);
  }
  const DType dtype = dice.pick(kHighPrecision);
  check_many(draw.arena, dtype, shapes, draw_output(dice), draw.context);
}

void uncast(const Draw& draw) {
  const OutputSpec stored = draw_fp8_output(draw.dice);
  const Shape shape = draw_shape(draw.dice, draw.aligned);
  check_dequantize(draw.arena, stored, shape, draw.dice.pick(kHighPrecision), draw.context);
}

void normalize(const Draw& draw) {
  ForwardSpec spec = draw_forward(draw.dice, draw.aligned, draw.specials);
  spec.sm_budget = draw.context.sm_budget;
  check_norm(draw.arena, spec);
}

void differentiate(const Draw& draw) {
  BackwardSpec spec = draw_backward(draw.dice, draw.aligned, draw.specials);
  spec.sm_budget = draw.context.sm_budget;
  check_norm(draw.arena, spec);
}

void plain_transpose(const Draw& draw) {
  const Shape shape = draw_shape(draw.dice, draw.aligned);
  check_transpose(draw.arena, draw.dice.pick(kDtypes), shape, draw.context);
}

void summing_transpose(const Draw& draw) {
  const Shape shape = draw_shape(draw.dice, draw.aligned);
  const DType dtype = draw.dice.pick(kFp8);
  const bool scaled = !draw.dice.one_in(3);
  check_transpose_dbias(draw.arena, dtype, shape, scaled, draw_sums(draw.dice), draw.context);
}

void swapped_dims(const Draw& draw) {
  const Shape leading{draw.dice.between(0, 20), draw.dice.any_size(20)};
  const Index cols = draw.dice.any_size(draw.aligned ? 64 : 1000) * (draw.aligned ? 16 : 1);
  check_swap(draw.arena, draw.dice.pick(kDtypes), leading.rows, leading.cols, cols, draw.context);
}

void scales(const Draw& draw) {
  Matrix& amax = draw.arena.input("amax", DType::F32, {1, draw.dice.any_size(3000)});
  const float size = draw.dice.pick({1e-35F, 1e-3F, 8.0F, 1e37F});
  amax.randomize(1, {.center = 4 * size, .spread = size});
  const DType fp8 = draw.dice.pick(kFp8);
  check_compute_scale(draw.arena, amax, fp8, draw_rule(draw.dice), draw.context);
}

void histories(const Draw& draw) {
  Dice& dice = draw.dice;
  const Shape shape{dice.any_size(1100), dice.any_size(100)};
  const DelayedUpdate args{.fp8 = dice.pick(kFp8),
                           .choice = dice.pick({AmaxChoice::Max, AmaxChoice::MostRecent}),
                           .margin = dice.pick({0.0F, 2.0F, 0.5F, -1.0F})};
  check_update(draw.arena, shape, args, dice.one_in(2), draw.context);
}

struct Family {
  const char* name;
  int percent;
  bool exact;  // So that it can take every special value at once.
  void (*check)(const Draw&);
};

constexpr Family kFamilies[] = {{"any source", 30, false, any_source},
                                {"plain cast", 8, true, plain_cast},
                                {"quantize_many", 6, true, many},
                                {"dequantize", 4, true, uncast},
                                {"norm_forward", 22, false, normalize},
                                {"norm_backward", 18, false, differentiate},
                                {"transpose", 4, true, plain_transpose},
                                {"transpose_dbias", 3, true, summing_transpose},
                                {"swap_first_dims", 2, true, swapped_dims},
                                {"compute_scale", 1, true, scales},
                                {"update_delayed_scales", 2, true, histories}};

const Family& draw_family(Dice& dice) {
  Index left = dice.between(1, 100);
  for (const Family& family : kFamilies) {
    left -= family.percent;
    if (left <= 0) return family;
  }
  return kFamilies[0];
}

// Sends small calls through the kernels that large ones take, and within the shared memory of smaller cards.
class OtherLaunchChoices {
 public:
  explicit OtherLaunchChoices(Dice& dice) {
    detail::set_knob("two_pass_kb", 0);
    detail::set_knob("few_rows", 0);
    detail::set_knob("lead_kb", dice.pick({0, -1}));
    detail::set_knob("shared_kb", dice.pick({99, 163, -1}));
    detail::set_knob("early_waves", dice.pick({0, -1}));
    detail::set_knob("prefetch_from", 0);
    detail::set_knob("prefetch_kb", dice.pick({32, 128}));
  }
  ~OtherLaunchChoices() {
    for (const std::string& knob : detail::knob_names()) detail::set_knob(knob, -1);
  }
  OtherLaunchChoices(const OtherLaunchChoices&) = delete;
  OtherLaunchChoices& operator=(const OtherLaunchChoices&) = delete;
};

TEST_P(Property, RandomCallsMatchFp64) {
  run_draws(2000, [](Dice& dice) {
    const Family& family = draw_family(dice);
    const bool aligned = dice.one_in(2);
    Specials specials = dice.pick({Specials::None, Specials::None, Specials::Tiny, Specials::NonFinite});
    if (family.exact && specials != Specials::None) specials = Specials::All;
    const Filling filling{dice.bits(), specials};
    Arena arena(device(), draw_placement(dice, aligned), filling);
    const Context context{.sm_budget = draw_sm_budget(dice)};
    std::optional<OtherLaunchChoices> choices;
    if (dice.one_in(2)) choices.emplace(dice);

    constexpr const char* kSpecials[] = {"no", "tiny", "non-finite", "all"};
    const Trace trace(fmt::format("{}, {}, {} special values, SM budget {}", family.name,
                                  aligned ? "aligned" : "unaligned", kSpecials[static_cast<int>(specials)],
                                  context.sm_budget));
    family.check({dice, arena, aligned, specials, context});
  });
}

}  // namespace
}  // namespace fuse8::test
