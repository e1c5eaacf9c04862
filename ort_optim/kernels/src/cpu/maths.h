// The inner loops of the CPU backend. maths.cpp is compiled once for each instruction set.
#pragma once

#include "../tasks.h"
#include "layers/loops.h"

namespace ort_optim::cpu {

constexpr int64_t kMostAhead = 32;      // Entries that a loop may read past the last.
constexpr int64_t kBlockFloats = 4096;  // The sums that one pass holds at a time, in L1.

// A sparse gradient's entries, ordered by row and then by position.
struct Runs {
  const uint64_t* entries;  // The row, and below it the position in `position_bits`.
  int position_bits;
  int64_t count;           // Of touched rows.
  const uint32_t* starts;  // Touched row `i` has the entries from starts[i] up to starts[i + 1].
  const int64_t* rows;
  const uint32_t* bags;  // By position: the row of values. Null if that is the position.
  const float* factors;  // By position: what the values are multiplied by. Null for 1.
};

struct Maths {
  const char* name;
  // The sum of (value * scale)^2.
  float (*squares)(const float* values, int64_t size, float scale);
  // Write the sums of touched rows [begin, end).
  void (*sum_rows)(const CoalesceTask& task, const Runs& runs, int64_t begin, int64_t end,
                   float* sums);
  // Sum and update touched rows [begin, end) in one pass, if a row fits in `kBlockFloats`.
  void (*sum_and_update)(const CoalesceTask& gradient, const Runs& runs, const UpdateTask& task,
                         int64_t begin, int64_t end);
  // Update touched rows [begin, end), or those elements if the rule and gradient have no rows.
  void (*update)(const UpdateTask& task, int64_t begin, int64_t end);
  // Whether the step begins with a pass over all elements, and that pass over [begin, end).
  bool (*sweep_due)(const UpdateTask& task);
  void (*sweep)(const UpdateTask& task, int64_t begin, int64_t end);
  Layers layers;
};

extern const Maths baseline, avx2, avx512;
extern const Maths* const maths;  // The one in use.

}  // namespace ort_optim::cpu
