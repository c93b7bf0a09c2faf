// The rules of docs/recipes.md in FP64, written for clarity. It shares no code with the library.
#pragma once

#include <cstdint>

#include "fuse8/output.hpp"
#include "fuse8/source.hpp"

namespace fuse8::reference {

// Formats. A code is an element's bits. FP8 saturates, the others overflow to Inf.
double decode(DType dtype, std::uint32_t code);
std::uint32_t encode(DType dtype, double value);
double round_to(DType dtype, double value);
double largest(DType dtype);
// The gap between the format's values at this magnitude.
double spacing(DType dtype, double value);

// Element `index` of a host array.
double load(const void* data, DType dtype, std::int64_t index);
void store(void* data, DType dtype, std::int64_t index, double value);

double activation(Activation f, double x);
double activation_slope(Activation f, double x);
// What the gated form multiplies by, and the slope of that.
double gate(Activation f, double b);
double gate_slope(Activation f, double b);

// The recipes define these by FP32 steps, so the results are exact.
float scale_from_amax(float amax, DType fp8, ScaleRule rule, float cap);
int e8m0_from_amax(float amax, DType fp8);
double e8m0_value(int code);

// The element offset, within `scales`, of the scale of element (row, col) of the untransposed matrix.
std::int64_t scale_offset(Scaling scaling, Direction direction, bool swizzled, const Scales& scales,
                          std::int64_t row, std::int64_t col);

}  // namespace fuse8::reference
