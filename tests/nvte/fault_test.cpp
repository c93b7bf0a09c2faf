// Breaks one argument of a random valid call. The call must be refused by name and write nothing, and must
// work once the argument is mended. harness/draws.hpp says how to choose the draws.
#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "calls.hpp"

namespace nvte_test {
namespace {

constexpr Fault kFaults[] = {Fault::NullHandle, Fault::DestroyedHandle, Fault::NullPointer, Fault::Rank,
                             Fault::Extent,     Fault::Short,           Fault::Dtype,       Fault::Mode,
                             Fault::Overlap,    Fault::Overflow};
constexpr const char* kFaultNames[] = {
    "a null handle",     "a destroyed handle",    "a null pointer", "a wrong rank",
    "a wrong extent",    "too little memory",     "a wrong dtype",  "an unknown scaling mode",
    "an input's memory", "extents that overflow", "host memory"};

// One buffer of one argument.
struct Site {
  [[nodiscard]] bool is_workspace() const { return argument->use == Use::Workspace; }
  [[nodiscard]] bool is_data() const { return param == kNVTERowwiseData || param == kNVTEColumnwiseData; }
  [[nodiscard]] bool is_block_scales() const {
    return (param == kNVTERowwiseScaleInv || param == kNVTEColumnwiseScaleInv) &&
           argument->tensor.wrapper.scaling_mode() != kPerTensor;
  }

  Argument* argument;
  NVTETensorParam param;
};

bool makes_the_call_invalid(Fault fault, const Site& site) {
  const std::vector<Fault>& tolerated = site.argument->tolerated;
  if (std::find(tolerated.begin(), tolerated.end(), fault) != tolerated.end()) return false;
  switch (fault) {
    case Fault::NullPointer:
      return site.is_data() || site.is_block_scales();  // A null scalar is switched off.
    case Fault::Extent:
      return !site.is_block_scales();  // They may have any padding.
    case Fault::Short:
      return site.is_workspace() || site.is_block_scales();
    case Fault::Overlap:
      return site.is_workspace() || (site.argument->use == Use::Output && site.param != kNVTEScale);
    default:
      return true;
  }
}

std::vector<Site> sites_for(Fault fault, Call& call) {
  std::vector<Site> sites;
  for (Argument& argument : call.arguments) {
    for (const NVTETensorParam param : argument.buffers) {
      const Site site{&argument, param};
      if (makes_the_call_invalid(fault, site)) sites.push_back(site);
    }
  }
  return sites;
}

// Just past the start of a matrix, since the very same memory would be a call in place.
void* inside_an_input(Dice& dice, const Call& call) {
  std::vector<char*> places;
  for (const Argument& argument : call.arguments) {
    if (argument.use != Use::Input && argument.use != Use::Flag) continue;
    auto* start =
        static_cast<char*>(argument.tensor.wrapper.get_parameter(argument.buffers.front()).data_ptr);
    places.push_back(argument.use == Use::Flag ? start : start + sizeof(float));
  }
  return places.at(dice.below(places.size()));
}

void change_rank(Dice& dice, NVTEShape& shape) {
  if (shape.data[shape.ndim - 1] > 1 && dice.one_in(2)) {
    --shape.ndim;
  } else {
    shape.data[shape.ndim++] = 2;
  }
}

void shorten(Dice& dice, const Call& call, const Site& site, NVTEShape& shape) {
  if (site.is_block_scales() && dice.one_in(2)) {
    shape.data[1] -= 4;  // Less could be all padding.
  } else if (site.is_workspace() && !call.needs_whole_workspace) {
    shape.data[0] = 100;
  } else {
    --shape.data[0];
  }
}

void overflow(Dice& dice, NVTEShape& shape) {
  if (dice.one_in(3)) {
    std::fill_n(shape.data, shape.ndim, std::size_t{1} << 62U);
  } else if (dice.one_in(2)) {
    shape.data[0] +=
        std::size_t{1} << 63U;  // With an even extent beside it, the product wraps to the right one.
  } else {
    for (int k = 0; k < 2; ++k) shape.data[shape.ndim++] = std::size_t{1} << 32U;
  }
}

NVTEDType wrong_dtype(Dice& dice, const Site& site) {
  if (site.is_workspace() || dice.one_in(3)) return static_cast<NVTEDType>(dice.pick({-1, 12, 99}));
  if (site.is_data() && dice.one_in(3)) return dice.pick({kNVTEByte, kNVTEFloat8E8M0});
  return dice.pick({kNVTEInt16, kNVTEInt32, kNVTEInt64, kNVTEFloat4E2M1});
}

void set_buffer(NVTETensor tensor, NVTETensorParam param, const NVTEBasicTensor& buffer) {
  nvte_set_tensor_param_v2(tensor, param, &buffer, sizeof(buffer));
}

void expect_refusal(const Call& call) {
  expect_refused(call.function + ": ", [&] { call.run(call); });
  for (const Argument& argument : call.arguments) EXPECT_TRUE(argument.tensor.untouched()) << argument.name;
}

// The fault goes into a second handle for the same memory, which leaves the argument itself whole.
void expect_refusal(Dice& dice, Call& call, Fault fault, const Site& site) {
  Argument& argument = *site.argument;
  const TensorWrapper& whole = argument.tensor.wrapper;
  const TensorWrapper copy(fault == Fault::Mode ? static_cast<NVTEScalingMode>(dice.pick({-1, 5, 100}))
                                                : whole.scaling_mode());
  for (int index = kNVTERowwiseData; index <= kNVTEColumnwiseAmax; ++index) {
    const auto param = static_cast<NVTETensorParam>(index);
    set_buffer(copy.data(), param, whole.get_parameter(param));
  }
  argument.handle = copy.data();

  NVTEBasicTensor buffer = whole.get_parameter(site.param);
  fuse8::support::Buffer host;
  switch (fault) {
    case Fault::NullHandle:
      argument.handle = nullptr;
      break;
    case Fault::DestroyedHandle:
      argument.handle = nvte_create_tensor(kPerTensor);
      nvte_destroy_tensor(argument.handle);
      break;
    case Fault::NullPointer:
      buffer.data_ptr = nullptr;
      break;
    case Fault::Rank:
      change_rank(dice, buffer.shape);
      break;
    case Fault::Extent: {
      std::size_t& extent = buffer.shape.data[dice.below(buffer.shape.ndim)];
      extent = dice.one_in(2) ? extent + 1 : extent - 1;
      break;
    }
    case Fault::Short:
      shorten(dice, call, site, buffer.shape);
      break;
    case Fault::Dtype:
      buffer.dtype = wrong_dtype(dice, site);
      break;
    case Fault::Mode:
      break;
    case Fault::Overlap:
      buffer.data_ptr = inside_an_input(dice, call);
      break;
    case Fault::Overflow:
      overflow(dice, buffer.shape);
      break;
    case Fault::HostMemory:
      host = fuse8::support::Buffer(transformer_engine::SimpleTensor(buffer).buffer_size_bytes(),
                                    fuse8::Device::cpu());
      buffer.data_ptr = host.data();
      break;
  }
  set_buffer(copy.data(), site.param, buffer);

  SCOPED_TRACE(testing::Message() << argument.name << " has " << kFaultNames[static_cast<int>(fault)]
                                  << ": scaling mode " << static_cast<int>(copy.scaling_mode()) << ", buffer "
                                  << static_cast<int>(site.param) << ", dtype "
                                  << static_cast<int>(buffer.dtype) << ", shape "
                                  << testing::PrintToString(dims_of(buffer.shape)));
  expect_refusal(call);
  argument.handle = whole.data();
}

void expect_success(const Call& call, fuse8::Device device) {
  call.run(call);
  fuse8::support::synchronize(device);
  bool wrote = false;
  for (const Argument& argument : call.arguments) {
    if (argument.use == Use::Output && !argument.tensor.untouched()) wrote = true;
  }
  EXPECT_TRUE(wrote) << "the mended call wrote no output";
}

TEST_P(NvteTest, RefusesAnyOneBrokenArgument) {
  fuse8::test::run_draws(10000, [this](Dice& dice) {
    Call call = draw_call(dice, *this);
    SCOPED_TRACE(call.function);
    if (!call.options.empty() && dice.one_in(8)) {
      call.bad_option = call.options[dice.below(call.options.size())];
      SCOPED_TRACE("a wrong " + call.bad_option);
      expect_refusal(call);
      call.bad_option.clear();
    } else {
      Fault fault{};
      std::vector<Site> sites;
      while (sites.empty()) {
        fault = dice.pick(kFaults);
        sites = sites_for(fault, call);
      }
      const Site site = sites[dice.below(sites.size())];
      expect_refusal(dice, call, fault, site);
    }
    expect_success(call, device);
  });
}

TEST_P(NvteTest, RefusesHostMemoryAmongDeviceMemory) {
  const char* check = std::getenv("FUSE8_CHECK");
  if (!device.is_cuda() || check == nullptr || std::string_view(check) != "1") {
    GTEST_SKIP() << "it needs a GPU and FUSE8_CHECK=1";
  }
  fuse8::test::run_draws(2000, [this](Dice& dice) {
    Call call = draw_call(dice, *this);
    SCOPED_TRACE(call.function);
    const std::vector<Site> sites = sites_for(Fault::HostMemory, call);
    const Site site = sites[dice.below(sites.size())];
    expect_refusal(dice, call, Fault::HostMemory, site);
    expect_success(call, device);
  });
}

}  // namespace
}  // namespace nvte_test
