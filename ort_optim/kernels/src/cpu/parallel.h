// Work is cut into pieces by its size alone, so results are the same on any number of threads.
#pragma once

#include <algorithm>

#include "../tasks.h"
#include "pool.h"

namespace ort_optim::cpu {

// How many threads a session that this thread opens will have, unless its nodes say.
inline thread_local int64_t usual_workers = 1;

// Calls `body(piece, begin, end)` for [0, total) in pieces of `grain`.
template <class Body>
void in_pieces(const Queue& queue, int64_t total, int64_t grain, Body body) {
  auto run = [&](int64_t piece) {
    body(piece, piece * grain, std::min(total, (piece + 1) * grain));
  };
  if (total <= grain) {
    if (total) run(0);
    return;
  }
  const auto call = [](void* data, size_t piece) { (*static_cast<decltype(run)*>(data))(piece); };
  const size_t pieces = ceil_div(total, grain);
  if (queue.threads) return Pool::shared().run(queue.threads, call, pieces, &run);
  queue.parallel_for(queue.pool, call, pieces, &run);
}

}  // namespace ort_optim::cpu
