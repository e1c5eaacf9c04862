// Reports on gradients, and the gate. Sums are taken in a fixed order, without atomics.
#pragma once

#include "../status.h"
#include "team.cuh"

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

// One block. `faults` may be null.
__global__ void finish_report(Reporting reporting, const Finding* findings, int64_t count,
                              const Faults* faults) {
  Finding mine{};
  for (int64_t i = threadIdx.x; i < count; i += kBlock) mine.merge(findings[i]);
  mine = merge_block(mine);
  if (threadIdx.x) return;
  const int fault = !faults ? kNone : faults->index ? kIndex : faults->offsets ? kOffsets : kNone;
  write_report(reporting, fault, mine.cause, mine.squares);
}

// `packs` packs, then the last few values singly. One block alone writes the report itself.
template <class At>
__global__ void examine_values(CheckTask task, int64_t packs, Finding* findings) {
  constexpr int kColumns = Lanes<At>::kColumns;
  const float scale = 1 / *task.reporting.loss_scale;
  Finding mine{};
#pragma unroll 4
  for (int64_t i = thread_number(); i < packs; i += thread_count()) {
    mine.take(At{i * kColumns}.load(task.values) * scale);
  }
  const int64_t last = packs * kColumns + thread_number();
  if (last < task.size) mine.take(task.values[last] * scale);
  mine = merge_block(mine);
  if (threadIdx.x) return;
  if (gridDim.x == 1) return write_report(task.reporting, kNone, mine.cause, mine.squares);
  findings[blockIdx.x] = mine;
}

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

}  // namespace
}  // namespace ort_optim
