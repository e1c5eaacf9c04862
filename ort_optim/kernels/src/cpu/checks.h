// Examine a gradient's values, and bring a sparse one's entries into the order of their rows.
#pragma once

#include "../status.h"
#include "maths.h"
#include "parallel.h"
#include "sort.h"

namespace ort_optim::cpu {

// Elements in one piece of work: large enough to repay a thread, small enough to stay in L2.
constexpr int64_t kGrain = 1 << 15;

inline int64_t rows_in_a_piece(int64_t width) {
  return ceil_div(kGrain, std::max<int64_t>(width, 16));
}

// What one piece of a gradient contributes to its report.
struct Finding {
  float squares;
  int cause;
};

// A finite sum of squares clears all of its values at once, so they are rarely looked at singly.
inline Finding examine(const Reporting& reporting, const float* values, int64_t size) {
  if (!reporting.finite && !reporting.norm) return {0, kNone};
  const float scale = 1 / *reporting.loss_scale;
  Finding finding{maths->squares(values, size, scale), kNone};
  if (reporting.finite && !(finding.squares <= FLT_MAX)) {
    for (int64_t i = 0; i < size; ++i) {
      finding.cause = first_cause(finding.cause, value_cause(values[i] * scale));
    }
  }
  return finding;
}

inline Finding together(const Finding* findings, int64_t count) {
  double squares = 0;
  int cause = kNone;
  for (int64_t i = 0; i < count; ++i) {
    squares += findings[i].squares;
    cause = first_cause(cause, findings[i].cause);
  }
  return {static_cast<float>(squares), cause};
}

// Sorts a sparse gradient's entries by row, then sums each row's in the order given.
class Coalescer {
 public:
  Coalescer(const CoalesceTask& task, Workspace& workspace)
      : task_(task),
        position_bits_(bits_for(task.entries)),
        grain_(rows_in_a_piece(task.width)),
        sort_(workspace, task.entries, position_bits_, bits_for(task.table_rows), kMostAhead),
        starts_(workspace.take<uint32_t>(task.entries + 1)),
        rows_(workspace.take<int64_t>(task.entries + 1)),
        bags_(workspace.take<uint32_t>(task.gradient == Gradient::kPooled ? task.entries : 0)),
        factors_(workspace.take<float>(task.mean ? task.entries : 0)),
        findings_(workspace.take<Finding>(ceil_div(task.entries, grain_))) {}

  // Finds the runs, unless the indices or offsets give a cause to refuse.
  int order(const Queue& queue) {
    const bool pooled = task_.gradient == Gradient::kPooled;
    // Without factors, an entry's bag can stand for its position, and need not be looked up.
    const bool by_bag = pooled && !task_.mean && !task_.index_weights &&
                        task_.bags <= task_.entries && assign_bags();
    const int64_t kept = make_keys(by_bag ? bags_ : nullptr);
    if (kept < 0) return kIndex;
    if (pooled && !by_bag && !assign_bags()) return kOffsets;
    runs_ = {sort_.sort(queue),
             position_bits_,
             0,
             starts_,
             rows_,
             pooled && !by_bag ? bags_ : nullptr,
             task_.mean ? factors_ : task_.index_weights};
    runs_.count = find_runs(runs_.entries, kept_ = kept);
    return kNone;
  }

  const Runs& runs() const { return runs_; }
  int64_t count() const { return runs_.count; }
  int64_t kept() const { return kept_; }

  // A piece takes the runs that start within it, so that pieces have like numbers of entries.
  int64_t first_run(int64_t entry) const {
    return std::lower_bound(starts_, starts_ + count(), entry) - starts_;
  }

  // Writes and examines the sums of one piece of `rows_in_a_piece` entries.
  void sum(int64_t from, int64_t to) const {
    const int64_t begin = first_run(from), end = first_run(to);
    float* sums = task_.summed + begin * task_.width;
    maths->sum_rows(task_, runs_, begin, end, sums);
    findings_[from / grain_] = examine(task_.reporting, sums, (end - begin) * task_.width);
  }

  Finding found() const { return together(findings_, ceil_div(kept_, grain_)); }

 private:
  // Padding sorts after every row. Returns the number of other entries, or -1 for a bad index.
  int64_t make_keys(const uint32_t* bags) {
    const CoalesceTask task = task_;
    const int shift = position_bits_;
    int64_t left_out = 0;
    bool bad = false;
    sort_.fill([&](int64_t i) {
      int64_t index = read_once(task.indices + i);
      if (__builtin_expect(!in_table(task, index) || is_padding(task, index), 0)) {
        bad |= !is_padding(task, index);
        index = task.table_rows, ++left_out;
      }
      return static_cast<uint64_t>(index) << shift | (bags ? bags[i] : i);
    });
    return bad ? -1 : task.entries - left_out;
  }

  // False for bad offsets. Padding is known by its key, since the indices are not read again.
  bool assign_bags() const {
    const uint64_t* keys = sort_.keys();
    const uint64_t first_padding = static_cast<uint64_t>(task_.table_rows) << position_bits_;
    int64_t end = read_once(task_.offsets);
    if (end != 0) return false;
    for (int64_t bag = 0; bag < task_.bags; ++bag) {
      const int64_t begin = std::exchange(end, read_once(task_.offsets + bag + 1));
      if (end < begin || end > task_.entries) return false;
      std::fill(bags_ + begin, bags_ + end, static_cast<uint32_t>(bag));
      if (task_.mean) {
        const auto length = std::count_if(keys + begin, keys + end,
                                          [&](uint64_t key) { return key < first_padding; });
        std::fill(factors_ + begin, factors_ + end,
                  1 / static_cast<float>(std::max<int64_t>(length, 1)));
      }
    }
    return end == task_.entries;
  }

  // Without branches: where a run ends cannot be predicted.
  int64_t find_runs(const uint64_t* entries, int64_t kept) const {
    const int shift = position_bits_;
    uint32_t* starts = starts_;
    int64_t count = 0, *rows = rows_;
    uint64_t previous = ~uint64_t{0};
    for (int64_t i = 0; i < kept; ++i) {
      starts[count] = static_cast<uint32_t>(i);
      rows[count] = static_cast<int64_t>(entries[i] >> shift);
      count += std::exchange(previous, entries[i] >> shift) != entries[i] >> shift;
    }
    starts[count] = static_cast<uint32_t>(kept);
    return count;
  }

  const CoalesceTask& task_;
  int position_bits_;
  int64_t grain_;
  RadixSort sort_;
  uint32_t* starts_;
  int64_t* rows_;
  uint32_t* bags_;
  float* factors_;
  Finding* findings_;
  Runs runs_{};
  int64_t kept_ = 0;
};

}  // namespace ort_optim::cpu
