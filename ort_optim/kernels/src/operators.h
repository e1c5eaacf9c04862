// The operators of the domain ort_optim. Each checks its node's types and shapes, describes the
// work as a task, and hands that to the backend. docs/kernels.md lists their inputs.
#pragma once

#include <vector>

#include "node.h"
#include "tasks.h"

namespace ort_optim {

struct Operator {
  virtual ~Operator() = default;
  virtual void compute(Node& node) const = 0;
};

// The two operators that give a report.
class Reporter : public Operator {
 protected:
  explicit Reporter(const Attributes& attributes) {
    reporting_.finite = attributes.flag("finite");
    reporting_.norm = attributes.flag("norm");
    reporting_.parameter = attributes.integer("parameter", 0);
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

class CoalesceGradient : public Reporter {
 public:
  explicit CoalesceGradient(const Attributes& attributes)
      : Reporter(attributes), weighted_(attributes.flag("weighted")) {
    task_.gradient = Gradient(attributes.choice("gradient", {"sparse", "pooled", "rows"}));
    task_.mean =
        attributes.choice("pooling", {"sum", "mean"}) && task_.gradient == Gradient::kPooled;
    task_.padded = attributes.flag("padded");
    task_.padding_idx = attributes.integer("padding_idx");
    if (weighted_ && (task_.mean || task_.gradient == Gradient::kRows)) {
      throw std::invalid_argument("per-index weights need a sparse gradient or sum pooling");
    }
  }

  void compute(Node& node) const override {
    CoalesceTask task = task_;
    task.reporting = begin_report(node);
    const Tensor weights = node.input("weights");
    if (!weights.shape.rank || !weights.shape.size()) weights.refuse("has no rows");
    task.table_rows = weights.shape.rows();
    task.width = weights.shape.width();

    const Tensor values = node.input("values"), indices = node.input("indices");
    task.entries = indices.shape.size();
    task.indices = indices.shaped(Shape::of({task.entries})).as<int64_t>();
    if (task.entries >= INT32_MAX || bits_for(task.entries) + bits_for(task.table_rows) > 64) {
      indices.refuse("has too many entries");
    }
    int64_t value_rows = task.gradient == Gradient::kRows ? task.table_rows : task.entries;
    if (task.gradient == Gradient::kPooled) {
      const Tensor offsets = node.input("offsets");
      value_rows = task.bags = offsets.shape.size() - 1;
      if (task.bags < 0 || task.bags >= INT32_MAX) offsets.refuse("needs bags + 1 entries");
      task.offsets = offsets.shaped(Shape::of({task.bags + 1})).as<int64_t>();
    }
    task.values = values.shaped(weights.shape.with_rows(value_rows)).as<float>();
    if (weighted_) {
      task.index_weights = node.input("index_weights").shaped(indices.shape).as<float>();
    }

    const int64_t capacity = std::max<int64_t>(1, std::min(task.entries, task.table_rows));
    task.reporting.report = allocate_report(node, backend::workspace_bytes(task));
    task.summed = node.output<float>(weights.shape.with_rows(capacity));
    task.rows = node.output<int64_t>(Shape::of({capacity}));
    task.count = node.output<int64_t>(Shape::of({1}));
    backend::run(task, task.reporting.report + 2, node.queue());
  }

 private:
  bool weighted_;
  CoalesceTask task_{};
};

class Gate : public Operator {
 public:
  explicit Gate(const Attributes& attributes) {
    task_.finite = attributes.flag("finite");
    task_.clip_norm = attributes.number("clip_norm");
    task_.groups = attributes.integer("groups", 0);
  }

  void compute(Node& node) const override {
    GateTask task = task_;
    task.step = node.scalar<int64_t>("step");
    task.loss_scale = node.scalar<float>("loss_scale");
    std::vector<Pair> pairs;
    pairs.reserve(node.inputs_left());
    for (int64_t group = 0; group < task.groups; ++group) {
      pairs.push_back({node.scalar<float>("learning_rate"), node.scalar<float>("momentum")});
    }
    while (node.inputs_left()) {
      const Tensor report = node.input("report");
      if (report.shape.size() < 2) report.refuse("needs two numbers");
      pairs.push_back({report.as<float>(), report.as<float>() + 1});
    }
    task.pairs = pairs.data();
    task.pair_count = static_cast<int64_t>(pairs.size());
    task.status = node.output<int64_t>(Shape::of({}));
    task.scale = node.output<float>(Shape::of({}));
    backend::run(task, node.queue());
  }

 private:
  GateTask task_{};
};

class Update : public Operator {
 public:
  Update(const Attributes& attributes, Rule rule) : sparse_(attributes.flag("sparse")) {
    task_.rule = rule;
    Options& options = task_.options;
    options.stochastic = attributes.choice("rounding", {"nearest", "stochastic"});
    options.salt = static_cast<uint32_t>(attributes.integer("salt"));
    options.scaled = attributes.flag("scaled");
    options.clip_value = attributes.number("clip_value");
    options.weight_decay = attributes.number("weight_decay");
    if (rule != Rule::kSgd) options.eps = attributes.number("eps");
    if (!is_rowwise(rule)) options.maximize = attributes.flag("maximize");

    switch (rule) {
      case Rule::kAdagrad:
        options.lr_decay = attributes.number("lr_decay");
        slots_ = {{"sum"}};
        break;
      case Rule::kAdamW:
        options.beta2 = attributes.number("beta2");
        slots_ = {{"exp_avg"}, {"exp_avg_sq"}};
        break;
      case Rule::kSgd:
        options.buffered = attributes.flag("buffered");
        options.nesterov = attributes.flag("nesterov");
        options.dampening = attributes.number("dampening");
        if (options.buffered) slots_ = {{"momentum_buffer"}};
        break;
      case Rule::kRowwiseAdagrad:
      case Rule::kEnsemble:
        options.decoupled = attributes.choice("weight_decay_mode", {"l2", "decoupled"});
        options.max_norm = attributes.number("max_norm");
        slots_ = {{"sum", Type::kFloat, true}};
        if (rule == Rule::kEnsemble) read_ensemble(attributes);
    }
  }

  void compute(Node& node) const override {
    UpdateTask task = task_;
    task.status = node.scalar<int64_t>("status");
    task.learning_rate = node.scalar<float>("learning_rate");
    task.momentum = node.scalar<float>("momentum");
    task.step = node.scalar<int64_t>("step");
    task.scale = node.scalar<float>("scale");
    task.seed = node.scalar<int64_t>("seed");

    Tensor tensors[4];
    tensors[0] = node.input("weights").of_type({Type::kFloat, Type::kHalf, Type::kBFloat});
    const Shape& shape = tensors[0].shape;
    if (!shape.size() || (!shape.rank && (sparse_ || is_rowwise(task.rule)))) {
      tensors[0].refuse("has no rows");
    }
    task.weight_type = tensors[0].type;
    task.table_rows = shape.rows();
    task.width = shape.width();
    for (size_t i = 0; i < slots_.size(); ++i) {
      const Slot& slot = slots_[i];
      tensors[i + 1] = node.input(slot.name).of_type({slot.type});
      tensors[i + 1].shaped(slot.per_row ? Shape::of({task.table_rows}) : shape);
    }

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
    for (size_t i = 0; i <= slots_.size(); ++i) {
      void* target = node.output(tensors[i].type, tensors[i].shape);
      if (target != tensors[i].data)
        backend::copy(target, tensors[i].data, tensors[i].bytes(), queue);
      (i ? task.state[i - 1] : task.weights) = target;
    }
    backend::run(task, queue);
  }

 private:
  struct Slot {
    const char* name;
    Type type = Type::kFloat;
    bool per_row = false;
  };

  void read_ensemble(const Attributes& attributes) {
    Options& options = task_.options;
    options.mode = Mode(attributes.choice("mode", {"counter", "iteration", "table"}));
    options.ema_decay = attributes.number("ema_decay");
    options.step_ema = attributes.integer("step_ema", 1);
    options.step_swap = attributes.integer("step_swap", 1);
    options.step_start = attributes.integer("step_start", 0);
    options.warm_start = attributes.flag("warm_start");
    const bool narrow = attributes.choice("slow_dtype", {"float32", "bfloat16"});
    task_.slow_type = narrow ? Type::kBFloat : Type::kFloat;
    slots_.push_back({"slow", task_.slow_type});
    if (options.mode != Mode::kTable) slots_.push_back({"counter", Type::kInt64, true});
  }

  bool sparse_;
  std::vector<Slot> slots_;
  UpdateTask task_{};
};

}  // namespace ort_optim
