// The operators of the domain ort_optim. Each checks its node's types and shapes, describes the
// work as a task, and hands that to the backend. docs/kernels.md lists their inputs.
#pragma once

#include <type_traits>
#include <vector>

#include "node.h"
#include "tasks.h"

namespace ort_optim {

struct Operator {
  virtual ~Operator() = default;
  virtual void compute(Node& node) const = 0;
};

template <class Chosen>
Operator* make(const Attributes& attributes) {
  return new Chosen(attributes);
}

// The two operators that give a report.
class Reporter : public Operator {
 protected:
  explicit Reporter(const Attributes& attributes) {
    reporting_.finite = attributes.flag("finite", true);
    reporting_.norm = attributes.flag("norm", false);
    reporting_.parameter = attributes.required("parameter");
  }

  Reporting begin_report(Node& node) const {
    Reporting reporting = reporting_;
    reporting.loss_scale = node.scalar<float>("loss_scale");
    return reporting;
  }

  // The report's output goes on past its two numbers, as workspace. That way ORT's allocator
  // provides it, on the right device and stream, and at a fixed address in a captured graph.
  static float* allocate_report(Node& node, size_t workspace_bytes) {
    return node.output<float>(Shape::of({2 + ceil_div(workspace_bytes, sizeof(float))}));
  }

 private:
  Reporting reporting_{};
};

// Takes the weights and gradients of any number of consecutive parameters.
class CheckGradient : public Reporter {
 public:
  explicit CheckGradient(const Attributes& attributes) : Reporter(attributes) {}

  void compute(Node& node) const override {
    Reporting reporting = begin_report(node);
    std::vector<CheckTask> tasks;
    size_t workspace_bytes = 0;
    do {
      const Shape shape = node.input("weights").shape;
      tasks.push_back({reporting, node.input("values").shaped(shape).as<float>(), shape.size()});
      workspace_bytes = std::max(workspace_bytes, backend::workspace_bytes(tasks.back()));
      reporting.continues = true;
      ++reporting.parameter;
    } while (node.inputs_left());

    float* report = allocate_report(node, workspace_bytes);
    const Queue queue = node.queue();
    for (CheckTask& task : tasks) {
      task.reporting.report = report;
      backend::run(task, report + 2, queue);
    }
  }
};

// What a gradient with indices is like, and how to read one.
class IndexedGradient {
 public:
  explicit IndexedGradient(const Attributes& attributes)
      : weighted_(attributes.flag("weighted", false)) {
    task_.gradient =
        Gradient(attributes.choice("gradient", {"sparse", "pooled", "rows"}, "sparse"));
    task_.mean =
        attributes.choice("pooling", {"sum", "mean"}, "sum") && task_.gradient == Gradient::kPooled;
    task_.padded = attributes.flag("padded", false);
    task_.padding_idx = attributes.integer("padding_idx", 0);
    if (weighted_ && (task_.mean || task_.gradient == Gradient::kRows)) {
      throw std::invalid_argument("per-index weights need a sparse gradient or sum pooling");
    }
  }

  // With a `column`, the values are those from there on in the rows of a wider matrix.
  template <class Inputs>
  CoalesceTask read(Inputs& node, const Tensor& weights, int64_t column = -1) const {
    CoalesceTask task = task_;
    if (!weights.shape.rank || !weights.shape.size()) weights.refuse("has no rows");
    task.table_rows = weights.shape.rows();
    task.width = weights.shape.width();

    const Tensor values = node.input("values"), indices = node.input("indices");
    task.entries = indices.shape.size();
    task.indices = indices.shaped(Shape::of({task.entries})).as<int64_t>();
    if (task.entries >= INT32_MAX || bits_for(task.entries) + bits_for(task.table_rows) > 64) {
      indices.refuse("has too many entries");
    }
    if (task.gradient == Gradient::kPooled) {
      const Tensor offsets = node.input("offsets");
      task.bags = offsets.shape.size() - 1;
      if (task.bags < 0 || task.bags >= INT32_MAX) offsets.refuse("needs bags + 1 entries");
      task.offsets = offsets.shaped(Shape::of({task.bags + 1})).as<int64_t>();
    }
    task.values_step = values.shape.width();
    if (column < 0) {
      values.shaped(weights.shape.with_rows(value_rows(task)));
    } else if (values.shape.rows() != value_rows(task) || column > task.values_step - task.width) {
      values.refuse("does not hold the table's gradient, with shape " + values.shape.text());
    }
    task.values = values.as<float>() + (value_rows(task) ? std::max<int64_t>(column, 0) : 0);
    if (weighted_) {
      const Tensor factors = node.input("index_weights");
      task.index_weights = factors.shaped(indices.shape).as<float>();
    }
    return task;
  }

  static int64_t value_rows(const CoalesceTask& task) {
    if (task.gradient == Gradient::kPooled) return task.bags;
    return task.gradient == Gradient::kRows ? task.table_rows : task.entries;
  }

 private:
  bool weighted_;
  CoalesceTask task_{};
};

class CoalesceGradient : public Reporter {
 public:
  explicit CoalesceGradient(const Attributes& attributes)
      : Reporter(attributes), gradient_(attributes) {}

  void compute(Node& node) const override {
    const Reporting reporting = begin_report(node);
    const Tensor weights = node.input("weights");
    CoalesceTask task = gradient_.read(node, weights);
    task.reporting = reporting;
    const int64_t capacity = std::max<int64_t>(1, std::min(task.entries, task.table_rows));
    task.reporting.report = allocate_report(node, backend::workspace_bytes(task));
    task.summed = node.output<float>(weights.shape.with_rows(capacity));
    task.rows = node.output<int64_t>(Shape::of({capacity}));
    task.count = node.output<int64_t>(Shape::of({1}));
    backend::run(task, task.reporting.report + 2, node.queue());
  }

 private:
  IndexedGradient gradient_;
};

// Each group's rate and momentum, and then each report.
inline void read_pairs(Node& node, int64_t groups, int64_t reports, std::vector<Pair>& pairs) {
  for (int64_t group = 0; group < groups; ++group) {
    pairs.push_back({node.scalar<float>("learning_rate"), node.scalar<float>("momentum")});
  }
  for (int64_t i = 0; i < reports; ++i) {
    const Tensor report = node.input("report");
    if (report.shape.size() < 2) report.refuse("needs two numbers");
    pairs.push_back({report.as<float>(), report.as<float>() + 1});
  }
}

class Gate : public Operator {
 public:
  explicit Gate(const Attributes& attributes) {
    task_.finite = attributes.flag("finite", true);
    task_.clip_norm = attributes.number("clip_norm", 0);
    task_.groups = attributes.required("groups");
  }

  void compute(Node& node) const override {
    GateTask task = task_;
    task.step = node.scalar<int64_t>("step");
    task.loss_scale = node.scalar<float>("loss_scale");
    std::vector<Pair> pairs;
    read_pairs(node, task.groups, static_cast<int64_t>(node.inputs_left()) - 2 * task.groups,
               pairs);
    task.pairs = pairs.data();
    task.pair_count = static_cast<int64_t>(pairs.size());
    task.status = node.output<int64_t>(Shape::of({}));
    task.scale = node.output<float>(Shape::of({}));
    backend::run(task, node.queue());
  }

 private:
  GateTask task_{};
};

// A rule with its options, and how to read the tensors that it updates.
class ChosenRule {
 public:
  using Tensors = Tensor[1 + kMostSlots];  // The weights, then the state.

  // `number` is the rule's place in rules/all.h.
  template <class Chosen>
  ChosenRule(const Attributes& attributes, Chosen rule, int number) {
    Options& options = task_.options;
    options.stochastic = attributes.choice("rounding", {"nearest", "stochastic"}, "stochastic");
    options.salt = static_cast<uint32_t>(attributes.integer("salt", 0));
    options.scaled = attributes.flag("scaled", false);
    options.overridden = attributes.flag("overridden", false);
    options.clip_value = attributes.number("clip_value", 0);

    static_assert(std::is_trivially_copyable_v<Chosen> && sizeof rule <= sizeof task_.rule_options);
    rule.read(attributes);
    memcpy(task_.rule_options, &rule, sizeof rule);
    task_.rule = number;
    task_.rowwise = Chosen::kRowwise;
    for (const Slot& slot : rule.slots()) {
      if (!slot.name) break;
      task_.per_row[slots_.size()] = slot.per_row;
      slots_.push_back(slot);
    }
  }

  const UpdateTask& task() const { return task_; }
  size_t slots() const { return slots_.size(); }

  void read(Node& node, bool sparse, UpdateTask& task, Tensors& tensors) const {
    if (task.options.overridden) {
      task.overrides = node.input("overrides").shaped(Shape::of({2})).as<float>();
    }
    tensors[0] = node.input("weights").of_type({Type::kFloat, Type::kHalf, Type::kBFloat});
    const Shape& shape = tensors[0].shape;
    if (!shape.rank && (sparse || task.rowwise)) tensors[0].refuse("has no rows");
    task.weight_type = tensors[0].type;
    task.weights = tensors[0].data;
    task.table_rows = shape.rows();
    task.width = shape.width();
    for (size_t i = 0; i < slots_.size(); ++i) {
      const Slot& slot = slots_[i];
      tensors[i + 1] = node.input(slot.name).of_type({slot.type});
      task.state[i] =
          tensors[i + 1].shaped(slot.per_row ? Shape::of({task.table_rows}) : shape).data;
    }
  }

 private:
  std::vector<Slot> slots_;
  UpdateTask task_{};
};

class Update : public Operator {
 public:
  template <class Chosen>
  Update(const Attributes& attributes, Chosen rule, int number)
      : sparse_(attributes.required("sparse")), rule_(attributes, rule, number) {}

  void compute(Node& node) const override {
    UpdateTask task = rule_.task();
    task.status = node.scalar<int64_t>("status");
    task.learning_rate = node.scalar<float>("learning_rate");
    task.momentum = node.scalar<float>("momentum");
    task.step = node.scalar<int64_t>("step");
    task.scale = node.scalar<float>("scale");
    task.seed = node.scalar<int64_t>("seed");

    ChosenRule::Tensors tensors;
    rule_.read(node, sparse_, task, tensors);
    const Shape& shape = tensors[0].shape;
    const Tensor grad = node.input("grad");
    task.grad = grad.shaped(sparse_ ? shape.with_rows(grad.shape.rows()) : shape).as<float>();
    if (sparse_) {
      const Tensor rows = node.input("rows");
      task.rows = rows.as<int64_t>();
      task.count = node.scalar<int64_t>("count");
      task.capacity = std::min(rows.shape.size(), grad.shape.rows());
      if (!task.capacity) rows.refuse("is empty");
    }

    // An output that the host has not bound onto its input starts as a copy of it.
    const Queue queue = node.queue();
    for (size_t i = 0; i <= rule_.slots(); ++i) {
      void* target = node.output(tensors[i].type, tensors[i].shape);
      if (target != tensors[i].data)
        backend::copy(target, tensors[i].data, tensors[i].bytes(), queue);
      (i ? task.state[i - 1] : task.weights) = target;
    }
    if (shape.size()) backend::run(task, queue);
  }

 private:
  bool sparse_;
  ChosenRule rule_;
};

}  // namespace ort_optim
