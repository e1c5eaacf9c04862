// The inner loops of the CPU backend. maths.cpp is compiled once for each instruction set.
#pragma once

#include "../tasks.h"

namespace ort_optim::cpu {

// A sparse gradient's entries, ordered by row and then by position.
struct Runs {
  const uint64_t* entries;  // The position is in the bits of `position_mask`.
  uint64_t position_mask;
  const uint32_t* starts;  // Touched row `i` has the entries from starts[i] up to starts[i + 1].
  const uint32_t* bags;    // By position: the row of values. Null if that is the position.
  const float* factors;    // By position: what the values are multiplied by. Null for 1.
};

struct Maths {
  const char* name;
  // The sum of (value * scale)^2.
  float (*squares)(const float* values, int64_t size, float scale);
  // Write the sums of touched rows [begin, end), and return their `squares`.
  float (*sum_rows)(const CoalesceTask& task, const Runs& runs, int64_t begin, int64_t end);
  // Update touched rows [begin, end), or those elements if the rule and gradient have no rows.
  void (*update)(const UpdateTask& task, int64_t begin, int64_t end);
  // Whether the step begins with a pass over all elements, and that pass over [begin, end).
  bool (*sweep_due)(const UpdateTask& task);
  void (*sweep)(const UpdateTask& task, int64_t begin, int64_t end);
};

extern const Maths baseline, avx2, avx512;

}  // namespace ort_optim::cpu
