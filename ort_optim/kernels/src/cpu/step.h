// A run of a `Step` on the CPU. After the gate it neither allocates nor fails.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "../step.h"
#include "checks.h"

namespace ort_optim::cpu {

// Pieces of many parameters, which threads take a few at a time.
class Batch {
 public:
  // Cuts [0, total) into pieces of `grain`. Each of the total stands for `cost` elements.
  void add(size_t owner, int64_t total, int64_t grain, int64_t cost) {
    for (int64_t begin = 0; begin < total; begin += grain) {
      if (load_ >= kGrain) {
        firsts_.push_back(pieces_.size());
        load_ = 0;
      }
      pieces_.push_back({owner, begin, std::min(total, begin + grain)});
      load_ += (pieces_.back().end - begin) * cost;
    }
  }

  size_t size() const { return pieces_.size(); }

  // Calls `body(number of the piece, owner, begin, end)`.
  template <class Body>
  void run(const Queue& queue, Body body) const {
    in_pieces(queue, firsts_.size(), 1, [&](size_t job, int64_t, int64_t) {
      const size_t last = job + 1 < firsts_.size() ? firsts_[job + 1] : pieces_.size();
      for (size_t i = firsts_[job]; i < last; ++i) {
        body(i, pieces_[i].owner, pieces_[i].begin, pieces_[i].end);
      }
    });
  }

 private:
  struct Piece {
    size_t owner;
    int64_t begin, end;
  };
  std::vector<Piece> pieces_;
  std::vector<size_t> firsts_;
  int64_t load_ = kGrain;
};

class StepRun {
 public:
  struct Part : StepPart {
    Finding finding{0, kNone};
    size_t first_finding = 0, findings = 0;
    bool summed_first = false;
    std::optional<Coalescer> coalescer;
  };

  static void run(Node& node, const GateTask& gate, const std::vector<Pair>& pairs,
                  const Reporting& reporting, std::vector<Part>& parts) {
    StepRun step(parts, reporting, node);
    *gate.scale = 1;  // A rule is asked whether it sweeps before the gate has set this.
    step.check();
    Verdict verdict;
    verdict.begin(gate);
    for (size_t i = 0; i < pairs.size(); ++i) {
      verdict.take(gate, i, *pairs[i].first, *pairs[i].second);
    }
    for (const Part& part : parts) {
      verdict.refuse(part.finding.cause, part.number);
      verdict.squares += part.finding.squares;
    }
    verdict.finish(gate);
    if (!verdict.status) step.apply();
  }

 private:
  StepRun(std::vector<Part>& parts, const Reporting& reporting, Node& node)
      : parts_(parts), reporting_(reporting), node_(node), queue_(node.queue()) {}

  // Gives each part its finding.
  void check() {
    allocate([](Part& part, Workspace& room) {
      if (part.indexed) part.coalescer.emplace(part.gradient, room);
    });
    order_and_examine();
    allocate([](Part& part, Workspace& room) {
      if (!part.summed_first) return;
      part.update.grad = part.gradient.summed =
          room.take<float>(part.coalescer->count() * part.gradient.width);
    });
    Batch sums;
    for (size_t i = 0; i < parts_.size(); ++i) {
      if (parts_[i].summed_first) add_entries(sums, i, 1);
    }
    sums.run(queue_, [&](size_t, size_t i, int64_t from, int64_t to) {
      parts_[i].coalescer->sum(from, to);
    });
    for (size_t i = 0; i < parts_.size(); ++i) {
      if (parts_[i].summed_first) parts_[i].finding = parts_[i].coalescer->found();
      plan_update(i);
    }
  }

  void apply() const {
    sweeps_.run(queue_, [&](size_t, size_t i, int64_t begin, int64_t end) {
      maths->sweep(parts_[i].update, begin, end);
    });
    updates_.run(queue_, [&](size_t, size_t i, int64_t begin, int64_t end) {
      const Part& part = parts_[i];
      if (!part.indexed) return maths->update(part.update, begin, end);
      const int64_t first = part.coalescer->first_run(begin), last = part.coalescer->first_run(end);
      if (part.summed_first) return maths->update(part.update, first, last);
      maths->sum_and_update(part.gradient, part.coalescer->runs(), part.update, first, last);
    });
  }

  // More entries than this are sorted by all threads together.
  static constexpr int64_t kSortedAlone = 1 << 16;

  // Calls `take` twice for each part: to measure the node's next output, and to share it out.
  template <class Take>
  void allocate(Take take) {
    Workspace measure(nullptr);
    for (Part& part : parts_) take(part, measure);
    Workspace room(node_.output<float>(Shape::of({ceil_div(measure.bytes(), sizeof(float))})));
    for (Part& part : parts_) take(part, room);
  }

  void add_entries(Batch& batch, size_t i, int64_t pieces_at_once) const {
    const int64_t width = parts_[i].gradient.width;
    batch.add(i, parts_[i].coalescer->kept(), pieces_at_once * rows_in_a_piece(width),
              std::max<int64_t>(width, 16));
  }

  // The sorts come first, since they cannot be cut, and then one read of every gradient.
  void order_and_examine() {
    Batch batch;
    for (size_t i = 0; i < parts_.size(); ++i) {
      Part& part = parts_[i];
      if (!part.indexed) continue;
      const CoalesceTask& gradient = part.gradient;
      part.summed_first =
          reporting_.norm || gradient.gradient == Gradient::kRows || gradient.width > kBlockFloats;
      // Storing the sums spares a second read of wide values, which pays if few rows are distinct.
      const bool is_wide = gradient.width > 128 && gradient.gradient == Gradient::kSparse &&
                           reporting_.finite && !part.squares;
      if (gradient.entries > kSortedAlone || is_wide) {
        part.finding.cause = part.coalescer->order(queue_);
        part.summed_first |= is_wide && 2 * part.coalescer->count() <= gradient.entries;
      } else {
        batch.add(i, 1, 1, 32 * gradient.entries);
      }
    }
    const size_t sorts = batch.size();
    for (size_t i = 0; i < parts_.size() && (reporting_.finite || reporting_.norm); ++i) {
      Part& part = parts_[i];
      if (part.summed_first || (part.squares && (part.indexed || is_cleared(*part.squares))))
        continue;
      if (part.indexed && i && parts_[i - 1].indexed && parts_[i - 1].findings &&
          std::tie(parts_[i - 1].whole, parts_[i - 1].whole_size) ==
              std::tie(part.whole, part.whole_size)) {
        part.first_finding = parts_[i - 1].first_finding, part.findings = parts_[i - 1].findings;
        continue;
      }
      part.first_finding = batch.size();
      batch.add(i, part.whole_size, kGrain, 1);
      part.findings = batch.size() - part.first_finding;
    }

    std::vector<Finding> findings(batch.size());
    batch.run(queue_, [&](size_t piece, size_t i, int64_t begin, int64_t end) {
      Part& part = parts_[i];
      if (piece < sorts) {
        part.finding.cause = part.coalescer->order(Queue{nullptr, nullptr, nullptr, 1});
      } else if (part.indexed) {
        findings[piece] = {maths->squares(part.whole + begin, end - begin, 1), kNone};
      } else {
        findings[piece] = examine(reporting_, part.update.grad + begin, end - begin);
      }
    });
    for (Part& part : parts_) {
      const Finding found = together(findings.data() + part.first_finding, part.findings);
      if (!part.indexed)
        part.finding = found;
      else if (part.finding.cause)
        part.summed_first = false;
      else if (reporting_.finite &&
               !is_safe(part.gradient, part.squares ? *part.squares : found.squares))
        part.summed_first = true;
    }
  }

  // Whether a dense gradient with that sum of squares need not be read. A norm must not depend on
  // the order of the sum.
  bool is_cleared(float squares) const {
    return !reporting_.norm && std::sqrt(squares) / std::fabs(*reporting_.loss_scale) < 1e18f;
  }

  // Whether no row's sum can be other than finite, nor its square. A norm bounds each element,
  // and a row has at most all the entries. NaN fails the comparison.
  bool is_safe(const CoalesceTask& gradient, float squares) const {
    const float* factors = gradient.index_weights;
    const double factor = factors ? maths->squares(factors, gradient.entries, 1) : 0;
    const double scale = 1 + 1 / std::fabs(double{*reporting_.loss_scale});
    return std::sqrt((1 + double{squares}) * (1 + factor)) * gradient.entries * scale < 1e18;
  }

  void plan_update(size_t i) {
    Part& part = parts_[i];
    UpdateTask& task = part.update;
    const int64_t size = task.table_rows * task.width;
    if (maths->sweep_due(task)) sweeps_.add(i, size, kGrain, 1);
    if (part.indexed) {
      task.rows = part.coalescer->runs().rows;
      add_entries(updates_, i, 2);
    } else if (!task.rowwise) {
      updates_.add(i, size, kGrain, 1);
    } else if (size) {
      updates_.add(i, task.table_rows, rows_in_a_piece(task.width), task.width);
    }
  }

  std::vector<Part>& parts_;
  const Reporting& reporting_;
  Node& node_;
  Queue queue_;
  Batch sweeps_, updates_;
};

}  // namespace ort_optim::cpu
