// Reports on gradients, and the gate. Sums are taken in a fixed order, without atomics.
#pragma once

#include "../status.h"
#include "launches.cuh"

namespace ort_optim {
namespace {

// What some values contribute to a report.
struct Finding {
  float squares;
  int cause;

  ORT_OPTIM_INLINE void merge(Finding other) {
    squares += other.squares;
    cause = first_cause(cause, other.cause);
  }

  ORT_OPTIM_INLINE void take(float g) { merge({g * g, value_cause(g)}); }

  ORT_OPTIM_INLINE void take(Floats g) {
    const float sum = total(g * g);
    if (sum <= FLT_MAX) {
      squares += sum;
    } else {
      for (float value : g.v) take(value);
    }
  }
};

// Every thread of the block calls this. The result is whole in thread 0.
ORT_OPTIM_INLINE Finding merge_block(Finding mine) {
  __shared__ Finding warps[kBlock / kWarp];
  for (int step = kWarp / 2; step; step /= 2) {
    mine.merge({__shfl_xor_sync(~0u, mine.squares, step), __shfl_xor_sync(~0u, mine.cause, step)});
  }
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = mine;
  __syncthreads();
  for (int warp = 1; !threadIdx.x && warp < kBlock / kWarp; ++warp) mine.merge(warps[warp]);
  return mine;
}

// Set by any thread that finds one. All store the same value, so no order is needed.
struct Faults {
  int index, offsets;
};

struct Finishing {
  Reporting reporting;
  const Finding* findings;
  int64_t count;
  const Faults* faults;  // May be null.
};

// One block.
__global__ void finish_report(const __grid_constant__ Several<Finishing> all) {
  const Finishing& f = all.mine();
  Finding mine{};
  for (int64_t i = threadIdx.x; i < f.count; i += kBlock) mine.merge(f.findings[i]);
  mine = merge_block(mine);
  if (threadIdx.x) return;
  const int fault = !f.faults ? kNone : f.faults->index ? kIndex : f.faults->offsets ? kOffsets : 0;
  write_report(f.reporting, fault, mine.cause, mine.squares);
}

struct Examining {
  CheckTask task;
  Finding* findings;
};

// Whole packs, then the last few values singly. One block alone writes the report itself.
template <class At>
__global__ void examine_values(const __grid_constant__ Several<Examining> all) {
  constexpr int kColumns = Lanes<At>::kColumns;
  const Examining& e = all.mine();
  const int64_t packs = e.task.size / kColumns;
  const float scale = 1 / *e.task.reporting.loss_scale;
  Finding mine{};
#pragma unroll 4
  for (int64_t i = thread_number(); i < packs; i += thread_count()) {
    mine.take(At{i * kColumns}.load(e.task.values) * scale);
  }
  const int64_t last = packs * kColumns + thread_number();
  if (last < e.task.size) mine.take(e.task.values[last] * scale);
  mine = merge_block(mine);
  if (threadIdx.x) return;
  if (gridDim.x == 1) return write_report(e.task.reporting, kNone, mine.cause, mine.squares);
  e.findings[blockIdx.x] = mine;
}

// Reports on dense gradients, each to a place of its own.
class Checks {
 public:
  void add(const CheckTask& task, Workspace& workspace) {
    // Each thread checks several packs, so that few findings are left to merge.
    const int64_t blocks = blocks_for(ceil_div(task.size, 32), cuda::kMostBlocks / 4 + 1);
    Finding* findings = workspace.take<Finding>(blocks);
    with_team(4, {task.values}, 0, [&](auto at, int) {
      examining_.add(examine_values<decltype(at)>, blocks, {task, findings});
    });
    if (blocks > 1) finishing_.add(finish_report, 1, {task.reporting, findings, blocks, nullptr});
  }

  void run(void* stream) const { examining_.run(stream), finishing_.run(stream); }

 private:
  Launches<Examining> examining_;
  Launches<Finishing> finishing_;
};

// Kernel arguments are limited to 4 KiB, so the gate takes its pairs in batches.
struct PairBatch {
  static constexpr int kSize = kBlock / 2;
  int64_t first;
  int count;
  Pair pairs[kSize];
};

// One block. Between batches, the verdict waits in the two outputs.
__global__ void judge(GateTask task, PairBatch batch) {
  __shared__ float values[PairBatch::kSize][2];
  if (static_cast<int>(threadIdx.x) < batch.count) {
    values[threadIdx.x][0] = *batch.pairs[threadIdx.x].first;
    values[threadIdx.x][1] = *batch.pairs[threadIdx.x].second;
  }
  __syncthreads();
  if (threadIdx.x) return;
  Verdict verdict;
  if (batch.first) {
    verdict = {*task.status, *task.scale};
  } else {
    verdict.begin(task);
  }
  for (int i = 0; i < batch.count; ++i)
    verdict.take(task, batch.first + i, values[i][0], values[i][1]);
  if (batch.first + batch.count == task.pair_count) return verdict.finish(task);
  *task.status = verdict.status;
  *task.scale = verdict.squares;
}

void decide(const GateTask& task, void* stream) {
  PairBatch batch{};
  do {
    batch.count =
        static_cast<int>(std::min<int64_t>(PairBatch::kSize, task.pair_count - batch.first));
    std::copy_n(task.pairs + batch.first, batch.count, batch.pairs);
    cuda::launch(judge, 1, 1, stream, task, batch);
    batch.first += batch.count;
  } while (batch.first < task.pair_count);
}

}  // namespace
}  // namespace ort_optim
