// Apply a rule. Every kernel reads `status` itself, so the host never waits for it.
#pragma once

#include "coalesce.cuh"
// After team.cuh, whose packs it uses.
#include "../rules/all.h"

namespace ort_optim {
namespace {

// A row's sum waits in shared memory, of which each lane has so many floats.
constexpr int kSummedALane = 16, kWidestSummed = kSummedALane * kWarp;

struct RowsUpdate {
  UpdateTask task;
  int log_lanes;
  bool sums;  // Whether `task.grad` is still to be added up, from these two.
  CoalesceTask gradient;
  Runs runs;
};

// A group of lanes for each row.
template <class Chosen, class At>
__global__ void update_rows(const __grid_constant__ Several<RowsUpdate> all) {
  __shared__ Floats room[kBlock * kSummedALane / 4];
  const RowsUpdate& update = all.mine();
  const UpdateTask& task = update.task;
  if (*task.status) return;
  const Lanes<At> team(update.log_lanes);
  float* sum = reinterpret_cast<float*>(room) +
               (threadIdx.x >> update.log_lanes << update.log_lanes) * kSummedALane;
  const int64_t given = task.rows ? *task.count : task.table_rows;
  const int64_t count = task.rows && given > task.capacity ? task.capacity : given;
  if (team.number() >= count) return;
  const Chosen rule(task);
  for (int64_t i = team.number(); i < count; i += team.count()) {
    const int64_t row = task.rows ? task.rows[i] : i;
    // `rows` need not come from CoalesceGradient, and a kernel has no way to raise an error.
    if (row < 0 || row >= task.table_rows) continue;
    const Runs& runs = update.runs;
    const float* grad =
        update.sums ? single_row(update.gradient, runs, i) : task.grad + i * task.width;
    const Span span{row, row * task.width, task.width, grad ? grad : sum};
    if constexpr (Chosen::kRowwise) rule.prefetch(team, span);
    // A lane reads only the columns that it has written.
    team.each(grad ? 0 : task.width, [&](At at) {
      at.store(sum, add_run(update.gradient, runs, at, runs.starts[i], runs.starts[i + 1]));
    });
    rule.apply(team, span);
  }
}

// A thread for each pack, then for each of the last few elements.
template <class Chosen, class At, bool kSweep>
__global__ void update_elements(const __grid_constant__ Several<UpdateTask> all) {
  const UpdateTask& task = all.mine();
  if (*task.status) return;
  constexpr int kColumns = Lanes<At>::kColumns;
  const int64_t packs = task.table_rows * task.width / kColumns;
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

// The updates of any number of parameters.
class Updates {
 public:
  // A gradient that `table` has not stored is added up on the way.
  void add(const UpdateTask& task, const Table* table = nullptr) {
    with_sweep(task, [&](auto tag) { by_element<typename decltype(tag)::type, true>(task); });
    with_kernel(task, [&](auto tag) {
      using Chosen = typename decltype(tag)::type;
      if constexpr (!Chosen::kRowwise) {
        if (!task.rows) return by_element<Chosen, false>(task);
      }
      RowsUpdate update{task, 0, table && !table->task.summed, {}, {}};
      if (update.sums) update.gradient = table->task, update.runs = table->runs;
      const float* grad = update.sums ? update.gradient.values : task.grad;
      with_update_team(task, task.width, grad, update.gradient.values_step, [&](auto at, int log) {
        update.log_lanes = log;
        const int64_t rows = task.rows ? task.capacity : task.table_rows;
        rows_.add(update_rows<Chosen, decltype(at)>, blocks_for(rows << log), update);
      });
    });
  }

  void run(void* stream) const { sweeps_.run(stream), elements_.run(stream), rows_.run(stream); }

 private:
  template <class Visit>
  static void with_update_team(const UpdateTask& task, int64_t width, const float* grad,
                               int64_t step, Visit visit) {
    // Per-row state is read singly, so where it lies does not matter.
    const auto slot = [&](int i) { return task.per_row[i] ? nullptr : task.state[i]; };
    static_assert(kMostSlots == 4);
    with_team(width, {task.weights, grad, slot(0), slot(1), slot(2), slot(3)}, step, visit);
  }

  template <class Chosen, bool kSweep>
  void by_element(const UpdateTask& task) {
    with_update_team(task, 4, task.grad, 0, [&](auto at, int) {
      using At = decltype(at);
      const int64_t packs = task.table_rows * task.width / Lanes<At>::kColumns;
      // Most steps do not sweep, and a small grid is quicker to dismiss.
      const int64_t blocks =
          blocks_for(packs, kSweep ? cuda::kMostBlocks / 8 + 1 : cuda::kMostBlocks * 8);
      (kSweep ? sweeps_ : elements_).add(update_elements<Chosen, At, kSweep>, blocks, task);
    });
  }

  Launches<UpdateTask> sweeps_, elements_;
  Launches<RowsUpdate> rows_;
};

}  // namespace
}  // namespace ort_optim
