// Plays a program that loads TransformerEngine late, as Python does, with libfuse8_overlay.so preloaded:
//
//   FUSE8_LOG=1 LD_PRELOAD=libfuse8_overlay.so fuse8_overlay_driver HOST_LIBRARY SCENARIO [global]
//
// All memory is the host's. `served`, `switches` and `stochastic` launch nothing in the host library, so they
// work over the real TransformerEngine too. The others need the stand-in.
#include <dlfcn.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "transformer_engine/cast.h"
#include "transformer_engine/normalization.h"

namespace {

void* host = nullptr;

void require(bool condition, const std::string& what) {
  if (!condition) throw std::logic_error(what);
}

// As the dynamic linker would bind it for a library that links the host: the global scope comes first.
template <class Function>
Function* symbol(const char* name) {
  void* address = dlsym(RTLD_DEFAULT, name);
  if (address == nullptr && host != nullptr) address = dlsym(host, name);
  require(address != nullptr, std::string("no library has ") + name);
  return reinterpret_cast<Function*>(address);
}

// Owns a handle of the host's.
class Owned {
 public:
  Owned(void* handle, const char* destroy) : handle_(handle), destroy_(symbol<void(void*)>(destroy)) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { destroy_(handle_); }

  operator void*() const { return handle_; }

 private:
  void* handle_;
  void (*destroy_)(void*);
};

struct HostTensor : Owned {
  explicit HostTensor(NVTEScalingMode mode = NVTE_DELAYED_TENSOR_SCALING)
      : Owned(symbol<decltype(nvte_create_tensor)>("nvte_create_tensor")(mode), "nvte_destroy_tensor") {}
  HostTensor(void* data, NVTEDType dtype, const NVTEShape& shape,
             NVTEScalingMode mode = NVTE_DELAYED_TENSOR_SCALING)
      : HostTensor(mode) {
    set(kNVTERowwiseData, NVTEBasicTensor{data, dtype, shape});
  }

  template <class Payload>
  void set(NVTETensorParam param, const Payload& value) const {
    symbol<decltype(nvte_set_tensor_param_v2)>("nvte_set_tensor_param_v2")(*this, param, &value,
                                                                           sizeof(value));
  }
};

struct HostConfig : Owned {
  HostConfig()
      : Owned(symbol<void*()>("nvte_create_quantization_config")(), "nvte_destroy_quantization_config") {}

  void turn_on(NVTEQuantizationConfigAttribute attribute) const {
    const std::uint8_t on = 1;
    symbol<decltype(nvte_set_quantization_config_attribute)>("nvte_set_quantization_config_attribute")(
        *this, attribute, &on, sizeof(on));
  }
};

constexpr NVTEShape kOne{{1}, 1};
constexpr NVTEShape kPair{{2}, 1};
constexpr NVTEShape kSquare{{2, 2}, 2};
using Codes = std::array<std::uint8_t, 4>;

// A 2 x 2 input and a per-tensor output with both directions.
struct Cast {
  std::array<float, 4> values{1, 2, -4, 0.5F};
  Codes rowwise{};
  Codes columnwise{};
  float scale_inv = 0;
  HostTensor x{values.data(), kNVTEFloat32, kSquare};
  HostTensor q;

  explicit Cast(NVTEScalingMode mode = NVTE_DELAYED_TENSOR_SCALING)
      : q(rowwise.data(), kNVTEFloat8E4M3, kSquare, mode) {
    q.set(kNVTEColumnwiseData, NVTEBasicTensor{columnwise.data(), kNVTEFloat8E4M3, kSquare});
    q.set(kNVTERowwiseScaleInv, NVTEBasicTensor{&scale_inv, kNVTEFloat32, kOne});
    q.set(kNVTEColumnwiseScaleInv, NVTEBasicTensor{&scale_inv, kNVTEFloat32, kOne});
  }

  void run(NVTEQuantizationConfig config = nullptr) const {
    symbol<decltype(nvte_quantize_v2)>("nvte_quantize_v2")(x, q, config, nullptr);
  }

  void check() const {
    require(rowwise == Codes{0x38, 0x40, 0xC8, 0x30} && columnwise == Codes{0x38, 0xC8, 0x40, 0x30} &&
                scale_inv == 1,
            "the cast is wrong");
  }
};

void with_workspace(const std::function<void(NVTETensor)>& call) {
  const HostTensor workspace;
  call(workspace);
  NVTEBasicTensor request{};
  symbol<decltype(nvte_get_tensor_param_v2)>("nvte_get_tensor_param_v2")(workspace, kNVTERowwiseData,
                                                                         &request, sizeof(request), nullptr);
  std::vector<char> memory(transformer_engine::SimpleTensor(request).buffer_size_bytes());
  request.data_ptr = memory.data();
  workspace.set(kNVTERowwiseData, request);
  call(workspace);
}

std::array<float, 2> cast_with_dbias(const Cast& cast) {
  std::array<float, 2> sums{};
  const HostTensor dbias(sums.data(), kNVTEFloat32, kPair);
  with_workspace([&](NVTETensor workspace) {
    symbol<decltype(nvte_quantize_dbias)>("nvte_quantize_dbias")(cast.x, cast.q, dbias, workspace, nullptr);
  });
  return sums;
}

void served() {
  for (int round = 0; round < 2; ++round) {
    Cast cast;
    cast.run(HostConfig());
    cast.check();
  }
  Cast cast;
  const std::array<float, 2> sums = cast_with_dbias(cast);
  cast.check();
  require(sums[0] == -3 && sums[1] == 2.5F, "dbias is wrong");
}

void switches() {
  symbol<void(bool)>("nvte_enable_cudnn_norm_fwd")(true);
  symbol<void(bool)>("nvte_enable_cudnn_norm_bwd")(false);
  symbol<void(bool)>("nvte_enable_zero_centered_gamma_in_weight_dtype")(true);
  // RMSNorm of ones is gamma + 1. With gamma = 2^-4 + 2^-11, that is 1.0625 only if it is rounded to BF16.
  std::array<float, 4> ones{1, 1, 1, 1};
  std::array<std::uint16_t, 2> weights{0x3D81, 0x3D81};
  std::array<float, 4> result{};
  std::array<float, 2> statistics{};
  const HostTensor x(ones.data(), kNVTEFloat32, kSquare);
  const HostTensor gamma(weights.data(), kNVTEBFloat16, kPair);
  const HostTensor z(result.data(), kNVTEFloat32, kSquare);
  const HostTensor rsigma(statistics.data(), kNVTEFloat32, kPair);
  with_workspace([&](NVTETensor workspace) {
    symbol<decltype(nvte_rmsnorm_fwd)>("nvte_rmsnorm_fwd")(x, gamma, 0, z, rsigma, workspace, 0, true,
                                                           nullptr);
  });
  std::printf("gamma + 1 = %.4f\n", result[0]);
}

void print_refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::runtime_error& error) {
    std::printf("refused: %s\n", error.what());
    return;
  }
  require(false, "a call that should have been refused succeeded");
}

void stochastic() {
  const HostConfig config;
  config.turn_on(kNVTEQuantizationConfigStochasticRounding);
  print_refusal([&] { Cast().run(config); });
}

void nvfp4() {
  Cast cast(NVTE_NVFP4_1D_SCALING);
  symbol<decltype(nvte_quantize)>("nvte_quantize")(cast.x, cast.q, nullptr);
  cast_with_dbias(cast);
}

// One call with the new fields at their defaults, then a new attribute, parameter, two dtypes and a mode.
void unknown() {
  const HostConfig config;
  Cast().run(config);
  config.turn_on(kNVTEQuantizationConfigNumAttributes);
  Cast().run(config);

  Cast flagged;
  flagged.q.set(kNVTENumTensorParams, std::uint8_t{1});
  flagged.run();
  for (const NVTEDType dtype : {kNVTEFloat8UE5M3, kNVTENumTypes}) {
    Cast retyped;
    retyped.x.set(kNVTERowwiseData, NVTEBasicTensor{retyped.values.data(), dtype, kSquare});
    retyped.run();
  }
  Cast(static_cast<NVTEScalingMode>(5)).run();
}

// Calls that fuse8 could serve, with no check on who did.
void unchecked() {
  Cast cast;
  cast.run();
  cast_with_dbias(cast);
}

// A scale on a high-precision input, without a workspace and with one; then high-precision data in mode 1.
void refused() {
  float scale = 2;
  Cast scaled;
  scaled.x.set(kNVTEScale, NVTEBasicTensor{&scale, kNVTEFloat32, kOne});
  scaled.run();
  print_refusal([&] { cast_with_dbias(scaled); });
  require(scaled.rowwise == Codes{}, "a refused call wrote something");

  std::array<float, 4> result{};
  Cast wide(NVTE_MXFP8_1D_SCALING);
  wide.q.set(kNVTERowwiseData, NVTEBasicTensor{result.data(), kNVTEFloat32, kSquare});
  cast_with_dbias(wide);
}

void drive(const std::vector<std::string>& arguments) {
  const std::map<std::string, void (*)()> scenarios = {
      {"served", served},   {"switches", switches},   {"stochastic", stochastic}, {"nvfp4", nvfp4},
      {"unknown", unknown}, {"unchecked", unchecked}, {"refused", refused}};
  require(arguments.size() >= 2 && scenarios.count(arguments[1]) != 0,
          "usage: fuse8_overlay_driver HOST_LIBRARY "
          "served|switches|stochastic|nvfp4|unknown|unchecked|refused [global]");
  require(dlsym(RTLD_DEFAULT, "nvte_create_tensor") == nullptr, "the overlay exports a handle function");
  print_refusal([] { symbol<decltype(nvte_quantize)>("nvte_quantize")(nullptr, nullptr, nullptr); });

  host = dlopen(arguments[0].c_str(), RTLD_LAZY | (arguments.back() == "global" ? RTLD_GLOBAL : RTLD_LOCAL));
  if (host == nullptr) throw std::runtime_error(dlerror());
  scenarios.at(arguments[1])();
  std::printf("%s: done\n", arguments[1].c_str());
}

}  // namespace

int main(int argc, char** argv) {
  try {
    drive(std::vector<std::string>(argv + 1, argv + argc));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "failed: %s\n", error.what());
    return 1;
  }
}
