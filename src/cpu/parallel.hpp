// Loops over independent tasks. Threads share nothing but a maximum, so their number changes no result.
#pragma once

#include <algorithm>

#include "cpu/kernels.hpp"

namespace fuse8::cpu {

// With fewer elements than this, waking the threads takes about as long as the work.
inline constexpr Index kParallelElements = Index{1} << 16;

// The largest of 0 and every task(k), none of them NaN. `elements` is the size of the whole job.
template <class Task>
float parallel_max(Index tasks, Index elements, const Task& task) {
  float largest = 0.0F;
  // Not an `if` clause, which would still allocate a team.
  if (tasks < 2 || elements < kParallelElements) {
    for (Index k = 0; k < tasks; ++k) largest = std::max(largest, task(k));
    return largest;
  }
#pragma omp parallel for schedule(static) reduction(max : largest)
  for (Index k = 0; k < tasks; ++k) largest = std::max(largest, task(k));
  return largest;
}

template <class Task>
void parallel_for(Index tasks, Index elements, const Task& task) {
  parallel_max(tasks, elements, [&](Index k) {
    task(k);
    return 0.0F;
  });
}

}  // namespace fuse8::cpu
