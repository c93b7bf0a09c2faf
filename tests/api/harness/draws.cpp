#include "harness/draws.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>

namespace fuse8::test {
namespace {

std::uint64_t setting(const char* variable, std::uint64_t usual) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return usual;
  const char* end = text + std::strlen(text);
  std::uint64_t value = 0;
  const std::from_chars_result read = std::from_chars(text, end, value);
  if (read.ec != std::errc() || read.ptr != end) {
    throw std::invalid_argument(std::string(variable) + " must be a whole number");
  }
  return value;
}

std::string repeating_command(std::uint64_t seed, std::uint64_t index) {
  const ::testing::TestInfo* info = ::testing::UnitTest::GetInstance()->current_test_info();
  std::ostringstream text;
  text << "FUSE8_TEST_SEED=" << seed << " FUSE8_TEST_FIRST=" << index << " FUSE8_TEST_DRAWS=1 "
       << program_invocation_name << " --gtest_filter=" << info->test_suite_name() << '.' << info->name();
  return text.str();
}

}  // namespace

Dice::Dice(std::uint64_t seed, std::uint64_t index) {
  std::seed_seq halves{seed, seed >> 32U, index, index >> 32U};
  engine_.seed(halves);
}

std::int64_t Dice::between(std::int64_t low, std::int64_t high) {
  return low + static_cast<std::int64_t>(below(static_cast<std::size_t>(high - low) + 1));
}

std::int64_t Dice::any_size(std::int64_t most) {
  const auto orders = static_cast<std::size_t>(std::bit_width(static_cast<std::uint64_t>(most)));
  const std::int64_t low = std::int64_t{1} << below(orders);
  return between(low, std::min(2 * low - 1, most));
}

void run_draws(std::uint64_t usual_count, const std::function<void(Dice&)>& check) {
  const std::uint64_t seed = setting("FUSE8_TEST_SEED", 8);
  const std::uint64_t first = setting("FUSE8_TEST_FIRST", 0);
  const std::uint64_t count = setting("FUSE8_TEST_DRAWS", usual_count);
  ASSERT_GT(count, 0U) << "FUSE8_TEST_DRAWS leaves nothing to check";
  for (std::uint64_t index = first; index < first + count; ++index) {
    Dice dice(seed, index);
    try {
      check(dice);
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    if (::testing::Test::HasFailure()) {
      FAIL() << "Draw " << index << " failed, after " << index - first << " had passed. Repeat it with\n  "
             << repeating_command(seed, index);
    }
  }
  std::cout << count << " draws passed, from index " << first << " of seed " << seed << '\n';
}

}  // namespace fuse8::test
