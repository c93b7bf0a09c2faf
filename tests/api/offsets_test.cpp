// Every operation on elements that lie more than 2^32 apart. A huge row stride gets there with little data.
#include <sys/mman.h>

#include <memory>
#include <new>

#include "harness/outputs.hpp"
#include "harness/target.hpp"

namespace fuse8::test {
namespace {

class Offsets : public OnTarget {};
FUSE8_RUN_ON(Offsets, Target::Cpu, Target::Cuda);

constexpr Index kSlotBytes = 512;
constexpr Index kRowBytes = 5 * kSlotBytes;
constexpr Index kFarPitch = Index{1} << 26;  // Row 128 starts at 16-bit element 2^32.

// On the CPU only the pages that are touched take memory.
std::shared_ptr<std::byte> reserve(std::size_t bytes, Device device) {
  if (device.is_cuda()) {
    const auto buffer = std::make_shared<support::Buffer>(bytes, device);
    return std::shared_ptr<std::byte>(buffer, buffer->data());
  }
  void* memory =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(memory),
                                    [bytes](std::byte* start) { munmap(start, bytes); });
}

// Rows that lie `pitch` bytes apart, with room for five matrices side by side.
class Slab {
 public:
  Slab(Device device, Index rows, Index pitch)
      : device_(device), rows_(rows), pitch_(pitch), memory_(reserve(rows * pitch, device)) {
    Arena host(Device::cpu());
    const View values = host.input("values", DType::BF16, {rows, kRowBytes / 2}).randomize(1).view();
    for (Index i = 0; i < rows; ++i) {
      support::copy_bytes(row(i), static_cast<const char*>(values.data) + i * kRowBytes, kRowBytes, device);
    }
  }

  [[nodiscard]] View matrix(Index slot, DType dtype, Index cols) const {
    return View(row(0) + slot * kSlotBytes, dtype, rows_, cols, device_).with_stride(pitch_ / size_of(dtype));
  }

  [[nodiscard]] Saved save(const char* label) const {
    constexpr Index kWords = kRowBytes / 4;
    Codes words(rows_ * kWords);
    for (Index i = 0; i < rows_; ++i) support::copy_bytes(&words[i * kWords], row(i), kRowBytes, device_);
    return {label, kWords, words};
  }

 private:
  [[nodiscard]] std::byte* row(Index i) const { return memory_.get() + i * pitch_; }

  Device device_;
  Index rows_;
  Index pitch_;
  std::shared_ptr<std::byte> memory_;
};

// The slab after each call on n x n matrices, and then the other outputs.
Snapshot run_every_operation(Device device, Index n, Index pitch) {
  const Slab slab(device, n, pitch);
  const View a = slab.matrix(0, DType::BF16, n);
  const View b = slab.matrix(1, DType::BF16, n);
  const View c = slab.matrix(2, DType::BF16, n);
  const View p = slab.matrix(3, DType::E4M3, n);
  const View q = slab.matrix(4, DType::E4M3, n);
  const Output into_c{.rowwise = c};
  const Output fp8{.rowwise = p, .columnwise = q};

  Arena arena(device);
  const Context context{.workspace = arena.workspace(std::size_t{1} << 20U)};
  const auto floats = [&](const char* label) { return arena.output(label, DType::F32, {1, n}).view(); };
  const View gamma = arena.input("gamma", DType::BF16, {1, n}).randomize(2).view();
  const View mu = floats("mu");
  const View rsigma = floats("rsigma");
  Output mx = TestOutput(arena, {.scaling = Scaling::MXFP8}, {n, n}).get();
  mx.rowwise = p;
  mx.columnwise = q;

  Snapshot states = {slab.save("the start")};
  const auto record = [&](const char* label) {
    states.push_back(slab.save(label));
    EXPECT_TRUE(states.back().codes != states[states.size() - 2].codes) << label << " changed nothing";
  };
  quantize(Values{a}, fp8);
  record("a cast");
  quantize_dbias(ActivationGrad{Activation::Gelu, b, a}, into_c, {floats("dbias")}, context);
  record("an activation's gradient");
  quantize(Gated{Activation::Silu, a, b}, {.columnwise = c});
  record("a gate");
  quantize(GatedGrad{Activation::Silu, c, a, b}, {.rowwise = slab.matrix(3, DType::E5M2, 2 * n)});
  record("a gate's gradient");
  quantize(Activated{Activation::Silu, a}, mx);
  record("an activation into MXFP8");
  dequantize(mx, c);
  record("dequantize");
  const ConstView input = b;
  quantize_many({&input, 1}, {&fp8, 1});
  record("quantize_many");
  transpose(a, c);
  record("transpose");
  transpose_dbias(p, nullptr, slab.matrix(2, DType::E4M3, n), {floats("transposed dbias")}, context);
  record("transpose_dbias");
  swap_first_dims(a, 3, n / 3, c);
  record("swap_first_dims");
  norm_forward({.x = a, .gamma = gamma, .z = into_c, .mu = mu, .rsigma = rsigma, .residual = b, .sum = b}, {},
               context);
  record("norm_forward by rows");
  norm_forward({.x = a, .gamma = gamma, .z = fp8, .mu = mu, .rsigma = rsigma}, {}, context);
  record("norm_forward by tiles");
  norm_backward({.dz = b,
                 .x = a,
                 .mu = mu,
                 .rsigma = rsigma,
                 .gamma = gamma,
                 .add = c,
                 .dx = c,
                 .dgamma = floats("dgamma")},
                {}, context);
  record("norm_backward");
  const View scale = arena.output("scale", DType::F32, {1, 64}).set({1.0}).view();
  update_delayed_scales({slab.matrix(0, DType::F32, 64), scale, slab.matrix(2, DType::F32, 64), scale});
  record("update_delayed_scales");

  arena.expect_intact();
  for (const Saved& saved : arena.snapshot()) states.push_back(saved);
  return states;
}

TEST_P(Offsets, PastTwoToThe32GiveTheSameBits) {
  if (device().is_cuda() && system_info().cuda_devices.at(0).memory_bytes < (std::size_t{12} << 30U)) {
    GTEST_SKIP() << "it needs 12 GiB of GPU memory";
  }
  for (const Index n : {144, 141}) {
    const Trace trace(describe(Shape{n, n}));
    const Snapshot wanted = run_every_operation(device(), n, kRowBytes);
    expect_same_bits(run_every_operation(device(), n, kFarPitch), wanted);
  }
}

}  // namespace
}  // namespace fuse8::test
