// The CUDA backend. It needs only plain pointers and a stream, never waits for the GPU, and
// allocates nothing, so a step can be captured in a CUDA graph.

#include "coalesce.cuh"
#include "report.cuh"
#include "update.cuh"

namespace ort_optim::backend {
namespace {

// Each thread checks several packs, so that few findings are left to merge.
int64_t check_blocks(const CheckTask& task) {
  return blocks_for(ceil_div(task.size, 32), cuda::kMostBlocks / 4 + 1);
}

template <class Visit>
void with_coalescer(const CoalesceTask& task, Workspace& workspace, Visit visit) {
  if (task.table_rows <= UINT32_MAX) return visit(Coalescer<uint32_t>(task, workspace));
  return visit(Coalescer<uint64_t>(task, workspace));
}

}  // namespace

const bool kOnGpu = cuda::kIsGpu;

const NamedOperator* own_operators() {
  static const NamedOperator none{};
  return &none;
}

const char* variant() { return "cuda"; }

size_t workspace_bytes(const CheckTask& task) { return check_blocks(task) * sizeof(Finding); }

size_t workspace_bytes(const CoalesceTask& task) {
  Workspace measure(nullptr);
  with_coalescer(task, measure, [](const auto&) {});
  return measure.bytes();
}

void run(const CheckTask& task, void* workspace, const Queue& queue) {
  const Reporting& reporting = task.reporting;
  if (!reporting.finite && !reporting.norm) {
    return cuda::clear(reporting.report, 2 * sizeof(float), queue.stream);
  }
  Finding* findings = static_cast<Finding*>(workspace);
  const int64_t blocks = check_blocks(task);
  with_team(4, {task.values}, [&](auto at, int) {
    using At = decltype(at);
    const int64_t packs = task.size / Lanes<At>::kColumns;
    cuda::launch(examine_values<At>, blocks, queue.stream, task, packs, findings);
  });
  if (blocks > 1)
    cuda::launch(finish_report, 1, queue.stream, reporting, findings, blocks, nullptr);
}

void run(const CoalesceTask& task, void* workspace, const Queue& queue) {
  Workspace pieces(workspace);
  with_coalescer(task, pieces, [&](auto&& coalescer) { coalescer.run(queue.stream); });
}

void run(const GateTask& task, const Queue& queue) {
  PairBatch batch{};
  do {
    batch.count =
        static_cast<int>(std::min<int64_t>(PairBatch::kSize, task.pair_count - batch.first));
    std::copy_n(task.pairs + batch.first, batch.count, batch.pairs);
    cuda::launch(judge, 1, queue.stream, task, batch);
    batch.first += batch.count;
  } while (batch.first < task.pair_count);
}

void run(const UpdateTask& task, const Queue& queue) {
  with_sweep(task, [&](auto tag) {
    launch_on_elements<typename decltype(tag)::type, true>(task, queue.stream);
  });
  with_kernel(task, [&](auto tag) {
    using Chosen = typename decltype(tag)::type;
    if constexpr (!Chosen::kRowwise) {
      if (!task.rows) return launch_on_elements<Chosen, false>(task, queue.stream);
    }
    launch_on_rows<Chosen>(task, queue.stream);
  });
}

void copy(void* target, const void* source, size_t bytes, const Queue& queue) {
  cuda::copy(target, source, bytes, queue.stream);
}

}  // namespace ort_optim::backend
