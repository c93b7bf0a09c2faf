// Failure messages that name the case and stay short when millions of elements are wrong.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <utility>

#include "fuse8/view.hpp"

namespace fuse8::test {

using Index = std::int64_t;

const char* name(DType dtype);

// Adds its text to every failure in its scope, an exception included.
class Trace {
 public:
  explicit Trace(const std::string& text) : trace_(__FILE__, __LINE__, text) {}
  ~Trace();

 private:
  ::testing::ScopedTrace trace_;
};

// Collects the wrong elements of one buffer, and at the end of its scope reports the first few.
class Mismatches {
 public:
  explicit Mismatches(std::string what) : what_(std::move(what)) {}
  Mismatches(const Mismatches&) = delete;
  Mismatches& operator=(const Mismatches&) = delete;
  ~Mismatches();

  void add(Index row, Index col, double got, double low, double high);
  void add(Index row, Index col, double got, double wanted) { add(row, col, got, wanted, wanted); }

 private:
  std::string what_;
  std::string lines_;
  Index count_ = 0;
};

}  // namespace fuse8::test
