// Apply a rule. Every kernel reads `status` itself, so the host never waits for it.
#pragma once

#include "team.cuh"
// After team.cuh, whose packs it uses.
#include "../rules/all.h"

namespace ort_optim {
namespace {

// A group of lanes for each row.
template <class Chosen, class At>
__global__ void update_rows(UpdateTask task, int log_lanes) {
  if (*task.status) return;
  const Lanes<At> team(log_lanes);
  const int64_t given = task.rows ? *task.count : task.table_rows;
  const int64_t count = task.rows && given > task.capacity ? task.capacity : given;
  if (team.number() >= count) return;
  const Chosen rule(task);
  for (int64_t i = team.number(); i < count; i += team.count()) {
    const int64_t row = task.rows ? task.rows[i] : i;
    // `rows` need not come from CoalesceGradient, and a kernel has no way to raise an error.
    if (row < 0 || row >= task.table_rows) continue;
    const Span span{row, row * task.width, task.width, task.grad + i * task.width};
    if constexpr (Chosen::kRowwise) rule.prefetch(team, span);
    rule.apply(team, span);
  }
}

// A thread for each of `packs` packs, then for each of the last few elements.
template <class Chosen, class At, bool kSweep>
__global__ void update_elements(UpdateTask task, int64_t packs) {
  if (*task.status) return;
  constexpr int kColumns = Lanes<At>::kColumns;
  const Chosen rule(task);
  if constexpr (kSweep) {
    if (!rule.due()) return;
  }
  const auto span = [&](int64_t first, int64_t width) {
    return Span{0, first, width, kSweep ? nullptr : task.grad + first};
  };
  for (int64_t i = thread_number(); i < packs; i += thread_count()) {
    rule.apply(Lanes<At>(0), span(i * kColumns, kColumns));
  }
  if constexpr (kColumns > 1) {
    const int64_t last = packs * kColumns + thread_number();
    if (last < task.table_rows * task.width) rule.apply(Lanes<Single>(0), span(last, 1));
  }
}

template <class Visit>
void with_update_team(const UpdateTask& task, int64_t width, Visit visit) {
  // Per-row state is read singly, so where it lies does not matter.
  const auto slot = [&](int i) { return task.per_row[i] ? nullptr : task.state[i]; };
  static_assert(kMostSlots == 4);
  with_team(width, {task.weights, task.grad, slot(0), slot(1), slot(2), slot(3)}, visit);
}

template <class Chosen, bool kSweep>
void launch_on_elements(const UpdateTask& task, void* stream) {
  with_update_team(task, 4, [&](auto at, int) {
    using At = decltype(at);
    const int64_t packs = task.table_rows * task.width / Lanes<At>::kColumns;
    // Most steps do not sweep, and a small grid is quicker to dismiss.
    const int64_t blocks =
        blocks_for(packs, kSweep ? cuda::kMostBlocks / 8 + 1 : cuda::kMostBlocks * 8);
    cuda::launch(update_elements<Chosen, At, kSweep>, blocks, stream, task, packs);
  });
}

template <class Chosen>
void launch_on_rows(const UpdateTask& task, void* stream) {
  with_update_team(task, task.width, [&](auto at, int log_lanes) {
    const int64_t rows = task.rows ? task.capacity : task.table_rows;
    cuda::launch(update_rows<Chosen, decltype(at)>, blocks_for(rows << log_lanes), stream, task,
                 log_lanes);
  });
}

}  // namespace
}  // namespace ort_optim
