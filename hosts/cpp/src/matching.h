// Decide whether a checkpoint fits a bundle, and what a trainer takes from it. Nothing changes
// here.
#pragma once

#include "bundle.h"
#include "checkpoint.h"

namespace ort_optim::host {

struct Progress {
  int64_t steps = 0, skipped = 0, seed = 0, batches = 0;
  std::vector<Json> rates;  // Each is a number, or the bundle's own schedule.
  Values pending;
};

bool is_a_rate(double rate);

// What it has for each of the bundle's tensors.
Values match_tensors(const Bundle& bundle, const Checkpoint& checkpoint, bool weights_only);

// `rates` are the trainer's, which stay where the file has a custom schedule.
Progress match_progress(const Bundle& bundle, const Checkpoint& checkpoint,
                        std::vector<Json> rates);

}  // namespace ort_optim::host
