// The CPU backend: picks an instruction set, and splits each task among threads.

#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "../status.h"
#include "maths.h"
#include "parallel.h"
#include "sort.h"

namespace ort_optim {
namespace cpu {
namespace {

// Elements in one piece of work: large enough to repay a thread, small enough to stay in L2.
constexpr int64_t kGrain = 1 << 15;

int64_t rows_in_a_piece(int64_t width) { return ceil_div(kGrain, std::max<int64_t>(width, 16)); }

// The widest set that this CPU runs, or the one that ORT_OPTIM_ISA names; null if it cannot.
const Maths* choose_maths() {
  const Maths* available[3] = {&baseline};
#ifdef ORT_OPTIM_X86_VARIANTS
  // Every CPU with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) available[1] = &avx2;
  if (available[1] && __builtin_cpu_supports("avx512f")) available[2] = &avx512;
#endif
  const char* wanted = getenv("ORT_OPTIM_ISA");
  const Maths* chosen = nullptr;
  for (const Maths* maths : available) {
    if (maths && (!wanted || !*wanted || !strcmp(wanted, maths->name))) chosen = maths;
  }
  return chosen;
}

const Maths* const maths = choose_maths();

// What one piece of a gradient contributes to its report.
struct Finding {
  float squares;
  int cause;
};

// A finite sum of squares clears all of its values at once, so they are rarely looked at singly.
Finding examine(const Reporting& reporting, float squares, const float* values, int64_t size) {
  Finding finding{squares, kNone};
  if (reporting.finite && !(squares <= FLT_MAX)) {
    const float scale = 1 / *reporting.loss_scale;
    for (int64_t i = 0; i < size; ++i) {
      finding.cause = first_cause(finding.cause, value_cause(values[i] * scale));
    }
  }
  return finding;
}

void report(const Reporting& reporting, const Finding* findings, int64_t count) {
  double squares = 0;
  int cause = kNone;
  for (int64_t i = 0; i < count; ++i) {
    squares += findings[i].squares;
    cause = first_cause(cause, findings[i].cause);
  }
  write_report(reporting, kNone, cause, static_cast<float>(squares));
}

// Sorts a sparse gradient's entries by row, then sums each row's in the order given.
class Coalescer {
 public:
  Coalescer(const CoalesceTask& task, Workspace& workspace)
      : task_(task),
        position_bits_(bits_for(task.entries)),
        grain_(rows_in_a_piece(task.width)),
        sort_(workspace, task.entries, position_bits_, bits_for(task.table_rows)),
        starts_(workspace.take<uint32_t>(task.entries + 1)),
        bags_(workspace.take<uint32_t>(task.gradient == Gradient::kPooled ? task.entries : 0)),
        factors_(workspace.take<float>(task.mean ? task.entries : 0)),
        findings_(workspace.take<Finding>(ceil_div(task.entries, grain_))) {}

  void run(const Queue& queue) {
    *task_.count = 0;
    const int64_t kept = make_keys();
    const bool pooled = task_.gradient == Gradient::kPooled;
    if (kept < 0) return write_report(task_.reporting, kIndex, kNone, 0);
    if (pooled && !assign_bags()) return write_report(task_.reporting, kOffsets, kNone, 0);

    const Runs runs{sort_.sort(queue), (uint64_t{1} << position_bits_) - 1, starts_,
                    pooled ? bags_ : nullptr, task_.mean ? factors_ : task_.index_weights};
    const int64_t count = *task_.count = find_runs(runs.entries, kept);
    // A piece takes the runs that start within it, so that pieces have like numbers of entries.
    in_pieces(queue, kept, grain_, [&](int64_t piece, int64_t from, int64_t to) {
      const int64_t begin = std::lower_bound(starts_, starts_ + count, from) - starts_;
      const int64_t end = std::lower_bound(starts_ + begin, starts_ + count, to) - starts_;
      findings_[piece] = examine(task_.reporting, maths->sum_rows(task_, runs, begin, end),
                                 task_.summed + begin * task_.width, (end - begin) * task_.width);
    });
    report(task_.reporting, findings_, ceil_div(kept, grain_));
  }

 private:
  // Padding sorts after every row. Returns the number of other entries, or -1 for a bad index.
  int64_t make_keys() const {
    const CoalesceTask task = task_;
    const int shift = position_bits_;
    uint64_t* keys = sort_.keys();
    int64_t kept = 0;
    for (int64_t i = 0; i < task.entries; ++i) {
      const int64_t index = read_once(task.indices + i);
      const bool padding = is_padding(task, index);
      if (!in_table(task, index) && !padding) return -1;
      keys[i] = static_cast<uint64_t>(padding ? task.table_rows : index) << shift | i;
      kept += !padding;
    }
    return kept;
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
    int64_t count = 0;
    uint64_t previous = ~uint64_t{0};
    for (int64_t i = 0; i < kept; ++i) {
      starts[count] = static_cast<uint32_t>(i);
      count += std::exchange(previous, entries[i] >> shift) != entries[i] >> shift;
    }
    starts[count] = static_cast<uint32_t>(kept);
    int64_t* rows = task_.rows;
    for (int64_t i = 0; i < count; ++i) rows[i] = static_cast<int64_t>(entries[starts[i]] >> shift);
    return count;
  }

  const CoalesceTask& task_;
  int position_bits_;
  int64_t grain_;
  RadixSort sort_;
  uint32_t *starts_, *bags_;
  float* factors_;
  Finding* findings_;
};

// `rows` need not come from CoalesceGradient, and two threads must never share one.
int64_t checked_count(const UpdateTask& task) {
  const int64_t count = read_once(task.count);
  bool sound = count >= 0 && count <= task.capacity;
  if (sound && count) {
    sound = task.rows[0] >= 0 && task.rows[count - 1] < task.table_rows;
    for (int64_t i = 1; i < count; ++i) sound &= task.rows[i - 1] < task.rows[i];
  }
  if (!sound) throw std::invalid_argument("'rows' must hold 'count' ascending rows of the table");
  return count;
}

}  // namespace
}  // namespace cpu

namespace backend {

using namespace cpu;

const bool kOnGpu = false;

const char* variant() { return maths ? maths->name : nullptr; }

size_t workspace_bytes(const CheckTask& task) {
  return ceil_div(task.size, kGrain) * sizeof(Finding);
}

size_t workspace_bytes(const CoalesceTask& task) {
  Workspace measure(nullptr);
  const Coalescer coalescer(task, measure);
  return measure.bytes();
}

void run(const CheckTask& task, void* workspace, const Queue& queue) {
  const Reporting& reporting = task.reporting;
  Finding* findings = static_cast<Finding*>(workspace);
  const int64_t size = reporting.finite || reporting.norm ? task.size : 0;
  in_pieces(queue, size, kGrain, [&](int64_t piece, int64_t begin, int64_t end) {
    const float* values = task.values + begin;
    const float squares = maths->squares(values, end - begin, 1 / *reporting.loss_scale);
    findings[piece] = examine(reporting, squares, values, end - begin);
  });
  report(reporting, findings, ceil_div(size, kGrain));
}

void run(const CoalesceTask& task, void* workspace, const Queue& queue) {
  Workspace pieces(workspace);
  Coalescer(task, pieces).run(queue);
}

void run(const GateTask& task, const Queue&) {
  Verdict verdict;
  verdict.begin(task);
  for (int64_t i = 0; i < task.pair_count; ++i) {
    verdict.take(task, i, *task.pairs[i].first, *task.pairs[i].second);
  }
  verdict.finish(task);
}

void run(const UpdateTask& task, const Queue& queue) {
  if (*task.status) return;
  const int64_t touched = task.rows ? checked_count(task) : task.table_rows;
  const int64_t size = task.table_rows * task.width;
  if (maths->sweep_due(task)) {
    in_pieces(queue, size, kGrain,
              [&](int64_t, int64_t begin, int64_t end) { maths->sweep(task, begin, end); });
  }
  const bool by_row = task.rows || task.rowwise;
  const int64_t total = by_row ? touched : size;
  in_pieces(queue, total, by_row ? rows_in_a_piece(task.width) : kGrain,
            [&](int64_t, int64_t begin, int64_t end) { maths->update(task, begin, end); });
}

void copy(void* target, const void* source, size_t bytes, const Queue&) {
  memcpy(target, source, bytes);
}

}  // namespace backend
}  // namespace ort_optim
