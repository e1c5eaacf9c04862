// Sum a sparse gradient's repeated rows: sort by row, then give each row to a group of lanes.
//
// A popular row would keep its group busy long after the others. So wherever `kFan` neighbouring
// entries share a row they are first added in parallel, then `kFan` of those sums, and so on. A
// group adds only the ends of its run at each level, in an order that the input alone decides.
#pragma once

#include <algorithm>

#include "report.cuh"

namespace ort_optim {
namespace {

constexpr int kLogFan = 4, kFan = 1 << kLogFan, kMostLevels = 5;

// A sparse gradient's entries, ordered by row and then by position.
struct Runs {
  const uint32_t* positions;
  const uint32_t* run_of;   // By entry: the number of its run, from 1.
  const uint32_t* starts;   // Touched row `i` has the entries from starts[i] up to starts[i + 1].
  const uint32_t* bags;     // By position. Null unless pooled.
  const uint32_t* lengths;  // By bag. Null unless the pooling is mean.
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
      sum = sum + at.load(task.values + source * task.width) * factor;
    }
    return sum;
  }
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
__global__ void make_keys(CoalesceTask task, Key* keys, uint32_t* positions, uint32_t* bags,
                          uint32_t* lengths, Faults* faults) {
  for (int64_t i = thread_number(); i <= task.entries; i += thread_count()) {
    const int64_t index = i < task.entries ? read_once(task.indices + i) : 0;
    const bool wanted = i < task.entries && !is_padding(task, index);
    bool kept = wanted && in_table(task, index);
    if (wanted && !kept) faults->index = 1;
    if (bags) kept &= task.bags > 0;
    if (bags && kept) bags[i] = find_bag(task, i);
    if (lengths && kept) atomicAdd(lengths + bags[i], 1u);
    keys[i] = static_cast<Key>(kept ? index : task.table_rows);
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
__global__ void list_runs(CoalesceTask task, const Key* keys, const uint32_t* run_of,
                          uint32_t* starts) {
  for (int64_t i = thread_number(); i <= task.entries; i += thread_count()) {
    if (i && keys[i] == keys[i - 1]) continue;
    const int64_t run = run_of[i] - 1, row = static_cast<int64_t>(keys[i]);
    starts[run] = static_cast<uint32_t>(i);
    if (row < task.table_rows) {
      task.rows[run] = row;
    } else {
      *task.count = run;
    }
  }
}

template <class At>
__global__ void add_level(CoalesceTask task, Runs runs, int level, int log_lanes) {
  const Lanes<At> team(log_lanes);
  const int shift = level * kLogFan;
  for (int64_t item = team.number(); item < task.entries >> shift; item += team.count()) {
    const uint32_t run = runs.run_of[item << shift];
    if (run != runs.run_of[((item + 1) << shift) - 1] || run > *task.count) continue;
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

template <class At>
__global__ void ORT_OPTIM_MANY_WARPS add_runs(CoalesceTask task, Runs runs, int log_lanes,
                                              Finding* findings) {
  const Lanes<At> team(log_lanes);
  const float scale = 1 / *task.reporting.loss_scale;
  const int64_t count = *task.count;
  Finding mine{};
  for (int64_t i = team.number(); i < count; i += team.count()) {
    const uint32_t begin = runs.starts[i], end = runs.starts[i + 1];
    const bool listed = task.gradient == Gradient::kRows;
    const float* first =
        task.values + (listed ? task.rows[i] : runs.source(runs.positions[begin])) * task.width;
    // Most rows occur once.
    const bool copy = listed || (end - begin == 1 && !runs.lengths && !task.index_weights);
    team.each(task.width, [&](At at) {
      const auto sum = copy ? at.load(first) : add_run(task, runs, at, begin, end);
      at.store(task.summed + i * task.width, sum);
      mine.take(sum * scale);
    });
  }
  mine = merge_block(mine);
  if (!threadIdx.x) findings[blockIdx.x] = mine;
}

// Lays out the workspace, and launches the kernels above in order.
template <class Key>
class Coalescer {
 public:
  Coalescer(const CoalesceTask& task, Workspace& workspace)
      : task_(task),
        size_(static_cast<int>(task.entries + 1)),
        bits_(bits_for(task.table_rows)),
        faults_(workspace.take<Faults>(1)),
        keys_(workspace.take<Key>(size_)),
        sorted_keys_(workspace.take<Key>(size_)),
        positions_(workspace.take<uint32_t>(size_)),
        sorted_positions_(workspace.take<uint32_t>(size_)),
        run_of_(workspace.take<uint32_t>(size_)),
        starts_(workspace.take<uint32_t>(size_)),
        bags_(task.gradient == Gradient::kPooled ? workspace.take<uint32_t>(size_) : nullptr),
        lengths_(task.mean ? workspace.take<uint32_t>(task.bags + 1) : nullptr),
        findings_(workspace.take<Finding>(blocks_for(task.entries * kWarp))) {
    int64_t partial_rows = 0;
    while (task.gradient != Gradient::kRows && levels_ < kMostLevels &&
           task.entries >> levels_ * kLogFan > 4 * kFan) {
      partial_rows += task.entries >> ++levels_ * kLogFan;
    }
    partial_ = workspace.take<float>(partial_rows * task.width);
    cuda::stable_sort(nullptr, sort_bytes_, keys_, sorted_keys_, positions_, sorted_positions_,
                      size_, bits_, nullptr);
    cuda::running_sum(nullptr, scan_bytes_, run_of_, size_, nullptr);
    scratch_ = workspace.take<char>(std::max(sort_bytes_, scan_bytes_));
  }

  void run(void* stream) {
    using cuda::launch;
    const int64_t blocks = blocks_for(size_);
    cuda::clear(faults_, sizeof(Faults), stream);
    if (lengths_) cuda::clear(lengths_, (task_.bags + 1) * sizeof(uint32_t), stream);
    launch(make_keys<Key>, blocks, stream, task_, keys_, positions_, bags_, lengths_, faults_);
    cuda::stable_sort(scratch_, sort_bytes_, keys_, sorted_keys_, positions_, sorted_positions_,
                      size_, bits_, stream);
    launch(mark_runs<Key>, blocks, stream, sorted_keys_, size_, run_of_);
    cuda::running_sum(scratch_, scan_bytes_, run_of_, size_, stream);
    launch(list_runs<Key>, blocks, stream, task_, sorted_keys_, run_of_, starts_);

    const Runs runs{sorted_positions_, run_of_, starts_, bags_, lengths_, levels_, partial_};
    with_team(task_.width, {task_.values, task_.summed}, [&](auto at, int log_lanes) {
      using At = decltype(at);
      for (int level = 1; level <= levels_; ++level) {
        const int64_t items = task_.entries >> level * kLogFan;
        launch(add_level<At>, blocks_for(items << log_lanes), stream, task_, runs, level,
               log_lanes);
      }
      const int64_t row_blocks = blocks_for(std::min(task_.entries, task_.table_rows) << log_lanes);
      launch(add_runs<At>, row_blocks, stream, task_, runs, log_lanes, findings_);
      launch(finish_report, 1, stream, task_.reporting, findings_, row_blocks, faults_);
    });
  }

 private:
  const CoalesceTask& task_;
  int size_, bits_, levels_ = 0;
  Faults* faults_;
  Key *keys_, *sorted_keys_;
  uint32_t *positions_, *sorted_positions_, *run_of_, *starts_, *bags_, *lengths_;
  Finding* findings_;
  float* partial_;
  size_t sort_bytes_ = 0, scan_bytes_ = 0;
  char* scratch_;
};

}  // namespace
}  // namespace ort_optim
