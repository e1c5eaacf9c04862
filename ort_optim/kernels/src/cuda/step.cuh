// A run of a `Step`: one sort for all tables, and a few launches for any number of parameters.
//
// A table's sums are not stored. They are added up once to be checked, and again for the update.
#pragma once

#include "../step.h"
#include "update.cuh"

namespace ort_optim {
namespace {

class StepRun {
 public:
  using Part = StepPart;

  static void run(Node& node, const GateTask& gate, std::vector<Pair>& pairs,
                  const Reporting& reporting, std::vector<Part>& parts) {
    const auto lay_out = [&](void* memory) {
      Workspace workspace(memory);
      const StepRun laid_out(reporting, parts, workspace);
      return std::pair(laid_out, workspace.bytes());
    };
    const int64_t floats = ceil_div(lay_out(nullptr).second, sizeof(float));
    const StepRun step = lay_out(node.output<float>(Shape::of({floats}))).first;
    node.output<float>(Shape::of({0}));
    void* stream = node.queue().stream;
    step.checks_.run(stream);
    step.coalescer_.run(stream);
    pairs.insert(pairs.end(), step.reports_.begin(), step.reports_.end());
    GateTask whole = gate;
    whole.pairs = pairs.data(), whole.pair_count = pairs.size();
    decide(whole, stream);

    Updates updates;
    size_t table = 0;
    for (Part& part : parts) {
      updates.add(part.update, part.indexed ? &step.coalescer_.tables()[table++] : nullptr);
    }
    updates.run(stream);
  }

 private:
  StepRun(const Reporting& shared, std::vector<Part>& parts, Workspace& workspace) {
    std::vector<CoalesceTask> tables;
    float* reports = workspace.take<float>(2 * parts.size());
    for (Part& part : parts) {
      UpdateTask& update = part.update;
      if (!part.indexed && !shared.finite && !shared.norm) continue;
      Reporting reporting = shared;
      reporting.parameter = part.number, reporting.report = reports + 2 * reports_.size();
      reports_.push_back({reporting.report, reporting.report + 1});
      if (!part.indexed) {
        checks_.add({reporting, update.grad, update.table_rows * update.width}, workspace);
        continue;
      }
      CoalesceTask& task = tables.emplace_back(part.gradient);
      update.capacity = std::max<int64_t>(1, std::min(task.entries, task.table_rows));
      task.reporting = reporting;
      update.rows = task.rows = workspace.take<int64_t>(update.capacity);
      update.count = task.count = workspace.take<int64_t>(1);
      if (task.width > kWidestSummed) {
        update.grad = task.summed = workspace.take<float>(update.capacity * task.width);
      }
    }
    coalescer_ = Coalescer(tables, workspace);
  }

  Checks checks_;
  Coalescer coalescer_;
  std::vector<Pair> reports_;
};

}  // namespace
}  // namespace ort_optim
