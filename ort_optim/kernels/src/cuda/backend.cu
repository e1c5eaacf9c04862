// The CUDA backend. It needs only plain pointers and a stream, never waits for the GPU, and
// allocates nothing, so a step can be captured in a CUDA graph.

#include "layers.cuh"
#include "step.cuh"

namespace ort_optim::backend {

const bool kOnGpu = cuda::kIsGpu;

const NamedOperator* own_operators() {
  static const NamedOperator operators[] = {
      {"Step", make<Step<StepRun>>},
      {"LookupBags", make<LookupBags<sum_parts>>},
      {"SoftmaxGradient", make<SoftmaxGradient>},
      {},
  };
  return operators;
}

const char* variant() { return "cuda"; }

size_t workspace_bytes(const CheckTask& task) {
  Workspace measure(nullptr);
  Checks().add(task, measure);
  return measure.bytes();
}

size_t workspace_bytes(const CoalesceTask& task) {
  Workspace measure(nullptr);
  Coalescer({task}, measure);
  return measure.bytes();
}

void run(const CheckTask& task, void* workspace, const Queue& queue) {
  if (!task.reporting.finite && !task.reporting.norm) {
    return cuda::clear(task.reporting.report, 2 * sizeof(float), queue.stream);
  }
  Workspace pieces(workspace);
  Checks checks;
  checks.add(task, pieces);
  checks.run(queue.stream);
}

void run(const CoalesceTask& task, void* workspace, const Queue& queue) {
  Workspace pieces(workspace);
  Coalescer({task}, pieces).run(queue.stream);
}

void run(const GateTask& task, const Queue& queue) { decide(task, queue.stream); }

void run(const UpdateTask& task, const Queue& queue) {
  Updates updates;
  updates.add(task);
  updates.run(queue.stream);
}

void copy(void* target, const void* source, size_t bytes, const Queue& queue) {
  cuda::copy(target, source, bytes, queue.stream);
}

}  // namespace ort_optim::backend
