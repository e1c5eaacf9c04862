// Sum a sparse gradient's repeated rows: sort by row, then give each row to a group of lanes.
// Any number of tables share the sort, each with a range of keys of its own.
//
// A popular row would keep its group busy long after the others. So wherever `kFan` neighbouring
// entries share a row they are first added in parallel, then `kFan` of those sums, and so on. A
// group adds only the ends of its run at each level, in an order that the input alone decides.
#pragma once

#include <algorithm>
#include <utility>

#include "report.cuh"

namespace ort_optim {
namespace {

constexpr int kLogFan = 4, kFan = 1 << kLogFan, kMostLevels = 5;

// A sparse gradient's entries, ordered by row and then by position.
struct Runs {
  const uint32_t* positions;
  const uint32_t* run_of;  // By entry: the number of its run, among those of all tables.
  uint32_t* starts;        // Touched row `i` has the entries from starts[i] up to starts[i + 1].
  uint32_t* bags;          // By position. Null unless pooled.
  uint32_t* lengths;       // By bag. Null unless the pooling is mean.
  int levels;
  float* partial;  // Level 1's sums, then level 2's, ...: level `l` has entries >> l * kLogFan.

  ORT_OPTIM_INLINE float* level(const CoalesceTask& task, int wanted) const {
    int64_t before = 0;
    for (int l = 1; l < wanted; ++l) before += task.entries >> l * kLogFan;
    return partial + before * task.width;
  }

  ORT_OPTIM_INLINE uint32_t source(uint32_t position) const {
    return bags ? bags[position] : position;
  }

  // The sum of items [begin, end) of a level; at level 0 those are the entries.
  template <class At>
  ORT_OPTIM_INLINE auto add(const CoalesceTask& task, At at, int l, uint32_t begin,
                            uint32_t end) const {
    decltype(at.load(task.values)) sum{};
    if (l) {
      const float* sums = level(task, l);
#pragma unroll 4
      for (uint32_t i = begin; i < end; ++i) sum = sum + at.load(sums + i * task.width);
      return sum;
    }
#pragma unroll 4
    for (uint32_t i = begin; i < end; ++i) {
      const uint32_t position = positions[i], source = this->source(position);
      const float factor = lengths              ? 1 / static_cast<float>(lengths[source])
                           : task.index_weights ? task.index_weights[position]
                                                : 1;
      sum = sum + at.load(task.values + source * task.values_step) * factor;
    }
    return sum;
  }
};

// One table's share of the work. It has one entry more than its gradient, past its last row.
struct Table {
  CoalesceTask task;  // Without `summed`, the sums are only examined.
  Runs runs;
  int64_t first_entry, first_key;
  Faults* faults;
  Finding* findings;
  void *keys, *sorted_keys;  // Of all tables.
  uint32_t* unsorted;        // Their positions.
  int level, log_lanes;      // For the launch at hand.
};

// For `bag` from 0 to `task.bags`, both included.
ORT_OPTIM_INLINE bool bad_offset(const CoalesceTask& task, int64_t bag) {
  const int64_t offset = task.offsets[bag];
  return (bag ? offset < task.offsets[bag - 1] : offset != 0) ||
         (bag == task.bags && offset != task.entries);
}

// The last bag that starts at or before `position`. In range even if the offsets are bad.
ORT_OPTIM_INLINE uint32_t find_bag(const CoalesceTask& task, int64_t position) {
  int64_t low = 0, high = task.bags;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (task.offsets[middle] <= position ? low : high) = middle;
  }
  return static_cast<uint32_t>(low);
}

// Dropped entries, and one more at the end, take a key past the last row.
template <class Key>
__global__ void make_keys(const __grid_constant__ Several<Table> all) {
  const Table& table = all.mine();
  const CoalesceTask& task = table.task;
  Key* keys = static_cast<Key*>(table.keys) + table.first_entry;
  uint32_t *positions = table.unsorted + table.first_entry, *bags = table.runs.bags;
  uint32_t* lengths = table.runs.lengths;
  Faults* faults = table.faults;
  for (int64_t i = thread_number(); i <= task.entries; i += thread_count()) {
    const int64_t index = i < task.entries ? read_once(task.indices + i) : 0;
    const bool wanted = i < task.entries && !is_padding(task, index);
    bool kept = wanted && in_table(task, index);
    if (wanted && !kept) faults->index = 1;
    if (bags) kept &= task.bags > 0;
    if (bags && kept) bags[i] = find_bag(task, i);
    if (lengths && kept) atomicAdd(lengths + bags[i], 1u);
    keys[i] = static_cast<Key>(table.first_key + (kept ? index : task.table_rows));
    positions[i] = static_cast<uint32_t>(i);
  }
  for (int64_t bag = thread_number(); bags && bag <= task.bags; bag += thread_count()) {
    if (bad_offset(task, bag)) faults->offsets = 1;
  }
}

template <class Key>
__global__ void mark_runs(const Key* keys, int64_t size, uint32_t* marks) {
  for (int64_t i = thread_number(); i < size; i += thread_count()) {
    marks[i] = !i || keys[i] != keys[i - 1];
  }
}

template <class Key>
__global__ void list_runs(const __grid_constant__ Several<Table> all) {
  const Table& table = all.mine();
  const CoalesceTask& task = table.task;
  const Key* keys = static_cast<const Key*>(table.sorted_keys) + table.first_entry;
  for (int64_t i = thread_number(); i <= task.entries; i += thread_count()) {
    if (i && keys[i] == keys[i - 1]) continue;
    const int64_t run = table.runs.run_of[i] - table.runs.run_of[0];
    const int64_t row = static_cast<int64_t>(keys[i]) - table.first_key;
    table.runs.starts[run] = static_cast<uint32_t>(i);
    if (row < task.table_rows) {
      task.rows[run] = row;
    } else {
      *task.count = run;
    }
  }
}

template <class At>
__global__ void add_level(const __grid_constant__ Several<Table> all) {
  const Table& table = all.mine();
  const CoalesceTask& task = table.task;
  const Runs& runs = table.runs;
  const Lanes<At> team(table.log_lanes);
  const int level = table.level, shift = level * kLogFan;
  for (int64_t item = team.number(); item < task.entries >> shift; item += team.count()) {
    const uint32_t run = runs.run_of[item << shift];
    if (run != runs.run_of[((item + 1) << shift) - 1] || run - runs.run_of[0] >= *task.count)
      continue;
    const uint32_t first = static_cast<uint32_t>(item) * kFan;
    team.each(task.width, [&](At at) {
      at.store(runs.level(task, level) + item * task.width,
               runs.add(task, at, level - 1, first, first + kFan));
    });
  }
}

template <class At>
ORT_OPTIM_INLINE auto add_run(const CoalesceTask& task, const Runs& runs, At at, uint32_t begin,
                              uint32_t end) {
  decltype(at.load(task.values)) sum{};
  int level = 0;
  for (; level < runs.levels; ++level) {
    const uint32_t first = (begin + kFan - 1) / kFan, last = end / kFan;
    if (first >= last) break;
    sum = sum + runs.add(task, at, level, begin, first * kFan);
    sum = sum + runs.add(task, at, level, last * kFan, end);
    begin = first;
    end = last;
  }
  return sum + runs.add(task, at, level, begin, end);
}

// The values of touched row `i`, if they need no adding up. Most rows occur once.
ORT_OPTIM_INLINE const float* single_row(const CoalesceTask& task, const Runs& runs, int64_t i) {
  if (task.gradient == Gradient::kRows) return task.values + task.rows[i] * task.values_step;
  if (runs.starts[i + 1] - runs.starts[i] > 1 || runs.lengths || task.index_weights) return nullptr;
  return task.values + runs.source(runs.positions[runs.starts[i]]) * task.values_step;
}

template <class At>
__global__ void ORT_OPTIM_MANY_WARPS add_runs(const __grid_constant__ Several<Table> all) {
  const Table& table = all.mine();
  const CoalesceTask& task = table.task;
  const Runs& runs = table.runs;
  const Lanes<At> team(table.log_lanes);
  const float scale = 1 / *task.reporting.loss_scale;
  const int64_t count = *task.count;
  Finding mine{};
  for (int64_t i = team.number(); i < count; i += team.count()) {
    const float* single = single_row(task, runs, i);
    team.each(task.width, [&](At at) {
      const auto sum =
          single ? at.load(single) : add_run(task, runs, at, runs.starts[i], runs.starts[i + 1]);
      if (task.summed) at.store(task.summed + i * task.width, sum);
      mine.take(sum * scale);
    });
  }
  mine = merge_block(mine);
  if (!threadIdx.x) table.findings[blockIdx.x] = mine;
}

// Lays out the workspace, and launches the kernels above in order.
class Coalescer {
 public:
  Coalescer() = default;

  Coalescer(const std::vector<CoalesceTask>& tasks, Workspace& workspace) {
    int64_t bags = 0;
    for (const CoalesceTask& task : tasks) {
      Table& table = tables_.emplace_back();
      table.task = task, table.first_entry = size_, table.first_key = key_count_;
      size_ += task.entries + 1, key_count_ += task.table_rows + 1;
      bags += task.mean ? task.bags + 1 : 0;
    }
    if (size_ > INT32_MAX) throw std::invalid_argument("the gradients have too many entries");
    if (tasks.empty()) return;
    const int64_t key_words = size_ * (has_long_keys() ? 2 : 1);
    keys_ = workspace.take<uint32_t>(key_words), sorted_keys_ = workspace.take<uint32_t>(key_words);
    unsorted_ = workspace.take<uint32_t>(size_), positions_ = workspace.take<uint32_t>(size_);
    run_of_ = workspace.take<uint32_t>(size_);
    uint32_t* starts = workspace.take<uint32_t>(size_);
    // What starts as zeros is in one piece: the faults, and then the lengths of bags.
    zeros_size_ = tasks.size() * sizeof(Faults) / sizeof(uint32_t) + bags;
    zeros_ = workspace.take<uint32_t>(zeros_size_);
    Faults* faults = reinterpret_cast<Faults*>(zeros_);
    uint32_t* lengths = zeros_ + (zeros_size_ - bags);
    for (Table& table : tables_) {
      const CoalesceTask& task = table.task;
      Runs& runs = table.runs;
      table.keys = keys_, table.sorted_keys = sorted_keys_, table.unsorted = unsorted_;
      table.faults = faults++, table.findings = workspace.take<Finding>(row_blocks(task, 5));
      runs.positions = positions_ + table.first_entry, runs.run_of = run_of_ + table.first_entry;
      runs.starts = starts + table.first_entry;
      if (task.gradient == Gradient::kPooled)
        runs.bags = workspace.take<uint32_t>(task.entries + 1);
      if (task.mean) runs.lengths = std::exchange(lengths, lengths + task.bags + 1);
      int64_t partial_rows = 0;
      while (task.gradient != Gradient::kRows && runs.levels < kMostLevels &&
             task.entries >> runs.levels * kLogFan > 4 * kFan) {
        partial_rows += task.entries >> ++runs.levels * kLogFan;
      }
      runs.partial = workspace.take<float>(partial_rows * task.width);
    }
    with_keys([&](auto key) { sort<decltype(key)>(nullptr, sort_bytes_, nullptr); });
    cuda::running_sum(nullptr, scan_bytes_, run_of_, size_, nullptr);
    scratch_ = workspace.take<char>(std::max(sort_bytes_, scan_bytes_));
  }

  const std::vector<Table>& tables() const { return tables_; }

  void run(void* stream) const {
    if (tables_.empty()) return;
    cuda::clear(zeros_, zeros_size_ * sizeof(uint32_t), stream);
    with_keys([&](auto key) { find_runs<decltype(key)>(stream); });
    Launches<Table> levels[kMostLevels], sums;
    Launches<Finishing> reports;
    for (Table table : tables_) {
      const CoalesceTask& task = table.task;
      with_team(task.width, {task.values, task.summed}, task.values_step, [&](auto at, int lanes) {
        table.log_lanes = lanes;
        for (table.level = 1; table.level <= table.runs.levels; ++table.level) {
          const int64_t blocks = blocks_for(task.entries >> table.level * kLogFan << lanes);
          levels[table.level - 1].add(add_level<decltype(at)>, blocks, table);
        }
        const bool is_read = task.summed || task.reporting.finite || task.reporting.norm;
        const int64_t blocks = is_read ? row_blocks(task, lanes) : 0;
        if (is_read) sums.add(add_runs<decltype(at)>, blocks, table);
        reports.add(finish_report, 1, {task.reporting, table.findings, blocks, table.faults});
      });
    }
    for (const Launches<Table>& level : levels) level.run(stream);
    sums.run(stream), reports.run(stream);
  }

 private:
  static int64_t row_blocks(const CoalesceTask& task, int log_lanes) {
    return blocks_for(std::min(task.entries, task.table_rows) << log_lanes);
  }

  bool has_long_keys() const { return key_count_ > UINT32_MAX; }

  template <class Visit>
  void with_keys(Visit visit) const {
    has_long_keys() ? visit(uint64_t()) : visit(uint32_t());
  }

  template <class Key>
  void sort(void* scratch, size_t& bytes, void* stream) const {
    cuda::stable_sort(scratch, bytes, static_cast<const Key*>(keys_),
                      static_cast<Key*>(sorted_keys_), unsorted_, positions_, size_,
                      bits_for(key_count_ - 1), stream);
  }

  template <class Key>
  void find_runs(void* stream) const {
    Launches<Table> keys, runs;
    for (const Table& table : tables_) {
      const int64_t blocks = blocks_for(table.task.entries + 1);
      keys.add(make_keys<Key>, blocks, table), runs.add(list_runs<Key>, blocks, table);
    }
    size_t sort_bytes = sort_bytes_, scan_bytes = scan_bytes_;
    keys.run(stream);
    sort<Key>(scratch_, sort_bytes, stream);
    cuda::launch(mark_runs<Key>, blocks_for(size_), 1, stream,
                 static_cast<const Key*>(sorted_keys_), size_, run_of_);
    cuda::running_sum(scratch_, scan_bytes, run_of_, size_, stream);
    runs.run(stream);
  }

  std::vector<Table> tables_;
  int64_t size_ = 0, key_count_ = 0, zeros_size_ = 0;
  void *keys_ = nullptr, *sorted_keys_ = nullptr;
  uint32_t *unsorted_ = nullptr, *positions_ = nullptr, *run_of_ = nullptr, *zeros_ = nullptr;
  size_t sort_bytes_ = 0, scan_bytes_ = 0;
  char* scratch_ = nullptr;
};

}  // namespace
}  // namespace ort_optim
