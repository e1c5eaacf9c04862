// `Step`: the checks, the gate and the updates of any number of parameters, in one node.
//
// It writes the weights and state that it is given, so only our own runtime records it. Until the
// gate it changes nothing. A backend's `Run` does the work, and may take two outputs as workspace.
#pragma once

#include <optional>
#include <vector>

#include "cpu/loans.h"
#include "operators.h"
#include "rules/all.h"

namespace ort_optim {

// One parameter in one run.
struct StepPart {
  int64_t number;  // In a status.
  UpdateTask update;
  bool indexed;
  CoalesceTask gradient;  // If it is `indexed`.
  // The matrix that holds the gradient, and the sum of its squares if its kernel has taken that.
  const float *whole, *squares;
  int64_t whole_size;
};

template <class Run>
class Step : public Operator {
 public:
  explicit Step(const Attributes& attributes) : reports_(attributes.required("reports")) {
    gate_.finite = attributes.flag("finite", true);
    gate_.clip_norm = attributes.number("clip_norm", 0);
    gate_.groups = attributes.required("groups");
    for (int64_t i = 0, count = attributes.required("parameters"); i < count; ++i) {
      const Attributes own = attributes.part("parameter", i);
      const int64_t group = own.required("group");
      if (group >= gate_.groups) throw std::invalid_argument("a parameter has no group");
      Parameter& parameter =
          parameters_.emplace_back(Parameter{own.required("number"),
                                             group,
                                             static_cast<uint32_t>(own.integer("salt", 0)),
                                             own.flag("lent", false),
                                             own.flag("measured", false),
                                             own.integer("column", -1),
                                             rule_of(attributes.part("group", group)),
                                             {}});
      if (own.flag("sparse", false)) parameter.indexed.emplace(own);
    }
  }

  void compute(Node& node) const override {
    GateTask gate = gate_;
    gate.step = node.scalar<int64_t>("step");
    gate.loss_scale = node.scalar<float>("loss_scale");
    gate.status = node.output<int64_t>(Shape::of({}));
    gate.scale = node.output<float>(Shape::of({}));
    const int64_t* seed = node.scalar<int64_t>("seed");
    std::vector<Pair> pairs;
    read_pairs(node, gate.groups, reports_, pairs);
    const Reporting reporting{gate.finite, gate.clip_norm > 0, 0, false, gate.loss_scale, nullptr};
    std::vector<Part> parts(parameters_.size());
    read_parts(node, parts);
    for (size_t i = 0; i < parts.size(); ++i) {
      UpdateTask& task = parts[i].update;
      task.learning_rate = pairs[parameters_[i].group].first;
      task.momentum = pairs[parameters_[i].group].second;
      task.step = gate.step;
      task.status = gate.status;
      task.scale = gate.scale;
      task.seed = seed;
      parts[i].gradient.reporting = reporting;
    }
    Run::run(node, gate, pairs, reporting, parts);
  }

 private:
  using Part = typename Run::Part;

  struct Parameter {
    int64_t number, group;
    uint32_t salt;
    bool lent;       // Its gradient is the next of a `Loan`.
    bool measured;   // After its gradient comes the sum of its squares.
    int64_t column;  // See `IndexedGradient`.
    ChosenRule rule;
    std::optional<IndexedGradient> indexed;
  };

  static ChosenRule rule_of(const Attributes& group) {
    const std::string name = group.text("rule", "");
    std::optional<ChosenRule> chosen;
    Rules::each([&](auto tag, int number) {
      using Chosen = typename decltype(tag)::type;
      if (name == Chosen::kName) chosen.emplace(group, Chosen{}, number);
    });
    if (!chosen) throw std::invalid_argument("there is no rule '" + name + "'");
    return *chosen;
  }

  void read_parts(Node& node, std::vector<Part>& parts) const {
    const Tensor ticket = node.input("ticket");  // Anything, if no gradient is lent.
    cpu::Loan loan;
    if (!backend::kOnGpu && ticket.type == Type::kInt64)
      loan.take(*ticket.shaped(Shape::of({})).as<int64_t>());
    for (size_t i = 0; i < parts.size(); ++i) {
      const Parameter& parameter = parameters_[i];
      Part& part = parts[i];
      part.number = parameter.number;
      part.indexed = parameter.indexed.has_value();
      part.update = parameter.rule.task();
      part.update.options.salt = parameter.salt;
      ChosenRule::Tensors tensors;
      parameter.rule.read(node, part.indexed, part.update, tensors);
      const auto read = [&](auto& inputs) {
        if (part.indexed) {
          const CoalesceTask& own = part.gradient =
              parameter.indexed->read(inputs, tensors[0], parameter.column);
          part.whole_size = IndexedGradient::value_rows(own) * own.values_step;
          part.whole = own.values - (part.whole_size ? std::max<int64_t>(parameter.column, 0) : 0);
        } else {
          const Tensor values = inputs.input("values");
          part.whole = part.update.grad = values.shaped(tensors[0].shape).as<float>();
          part.whole_size = values.shape.size();
        }
      };
      parameter.lent ? read(loan) : read(node);
      if (parameter.measured) part.squares = node.scalar<float>("squares");
    }
  }

  GateTask gate_{};
  int64_t reports_;
  std::vector<Parameter> parameters_;
};

}  // namespace ort_optim
