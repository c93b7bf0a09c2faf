// The benchmark's check must fail a call that is wrong in any one output.
#include <gtest/gtest.h>

#include <cstring>

#include "cli/harness.hpp"
#include "support/reference.hpp"

namespace fuse8::cli {
namespace {

void shrink(const View& x) {
  for (int64_t k = 0; k < x.rows * x.cols; ++k) {
    if (x.dtype == DType::Byte) {
      --static_cast<std::uint8_t*>(x.data)[k];
    } else {
      reference::store(x.data, x.dtype, k, 0.8 * reference::load(x.data, x.dtype, k));
    }
  }
}

void forget_the_last_row(const View& x) {
  std::memset(x.columns((x.rows - 1) * x.row_stride, 0).data, 0xFF, x.cols * size_of(x.dtype));
}

View scales_of(const Problem& p, const Scales& scales) {
  if (scales.data == nullptr) return {};
  return {
      scales.data, p.test.scaling == Scaling::MXFP8 ? DType::Byte : DType::F32, scales.rows, scales.cols, {}};
}

// Those of the last tensor, whether the case has them or not. Statistics are inputs in backward.
std::array<View, 10> outputs_of(const Problem& p) {
  const Operands& o = p.tensors.back();
  const bool is_forward = p.test.op == Op::NormForward;
  return {o.out.rowwise,
          o.out.columnwise,
          o.sum,
          o.dbias,
          o.dgamma,
          is_forward ? o.mu : View{},
          is_forward ? o.rsigma : View{},
          scales_of(p, o.out.rowwise_scale_inv),
          scales_of(p, o.out.columnwise_scale_inv),
          o.out.amax == nullptr || p.test.is_routed() ? View{} : View(o.out.amax, DType::F32, 1, 1, {})};
}

TEST(BenchCheck, NoticesAnyWrongOutput) {
  const std::unique_ptr<Machine> machine = open_machine("cpu");
  const Provider right = native_provider(*machine, Backend::Native);
  Harness harness(*machine, {}, true);
  Pool memory({}, 1 << 22);
  for (const Case* c : select_cases({"*"})) {
    const Cell cell{c, {40, 192}};
    harness.load(cell);
    EXPECT_EQ(harness.measure(right).message, "") << c->name;
    const auto outputs = outputs_of(Problem(*c, cell.shape, {}, memory.reserve(0)));
    for (std::size_t k = 0; k < outputs.size(); ++k) {
      for (const auto spoil : {shrink, forget_the_last_row}) {
        // The last row of scales may be padding.
        if (!outputs.at(k).present() || (spoil != shrink && k >= 7)) continue;
        const auto prepare = [&](const Problem& p) {
          return Call{[&p, k, spoil, call = right.prepare(p)] {
            call.run();
            spoil(outputs_of(p).at(k));
          }};
        };
        EXPECT_EQ(harness.measure({"wrong", prepare}).status, Status::Failed) << c->name << ", output " << k;
      }
    }
  }
}

}  // namespace
}  // namespace fuse8::cli
