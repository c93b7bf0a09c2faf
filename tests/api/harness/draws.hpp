// The seeded draws of a property test.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>

namespace fuse8::test {

// Its numbers follow from the seed and the index alone. It uses no standard distribution, as those differ
// between libraries. Throw it once in an expression, unless braces fix the order of evaluation.
class Dice {
 public:
  Dice(std::uint64_t seed, std::uint64_t index);

  std::uint64_t bits() { return engine_(); }
  std::size_t below(std::size_t count) { return bits() % count; }
  bool one_in(std::size_t count) { return below(count) == 0; }
  // Both ends are included.
  std::int64_t between(std::int64_t low, std::int64_t high);
  // From 1 to `most`, with every binary order of magnitude equally likely.
  std::int64_t any_size(std::int64_t most);

  template <class T, std::size_t N>
  T pick(const T (&choices)[N]) {
    return choices[below(N)];
  }

 private:
  std::mt19937_64 engine_;
};

// Runs FUSE8_TEST_DRAWS draws, or else `usual_count`, from index FUSE8_TEST_FIRST of seed FUSE8_TEST_SEED.
// It stops at the first that fails, and prints the command that repeats it.
void run_draws(std::uint64_t usual_count, const std::function<void(Dice&)>& check);

}  // namespace fuse8::test
