#include "harness/report.hpp"

#include <fmt/format.h>

#include <exception>

namespace fuse8::test {
namespace {

constexpr int kLinesPerBuffer = 4;
constexpr int kBuffersPerTest = 8;

int failures_so_far() {
  return ::testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count();
}

}  // namespace

const char* name(DType dtype) {
  constexpr const char* kNames[] = {"F32", "F16", "BF16", "E4M3", "E5M2", "Byte"};
  return kNames[static_cast<int>(dtype)];
}

Trace::~Trace() {
  if (std::uncaught_exceptions() > 0) {
    ADD_FAILURE() << "this case threw";
  }
}

void Mismatches::add(Index row, Index col, double got, double low, double high) {
  if (++count_ > kLinesPerBuffer) return;
  lines_ += fmt::format("\n  [{}][{}] is {:.10g}, expected {:.10g}", row, col, got, low);
  if (low < high) lines_ += fmt::format(" to {:.10g}", high);
}

Mismatches::~Mismatches() {
  if (count_ > 0 && failures_so_far() < kBuffersPerTest) {
    ADD_FAILURE() << what_ << ": " << count_ << " wrong" << lines_;
  }
}

}  // namespace fuse8::test
