// The list of rules, and the way from a task to its kernel.
#pragma once

#include "adagrad.h"
#include "adam.h"
#include "ensemble.h"
#include "partial_rowwise_adam.h"
#include "row_history.h"
#include "rowwise_adagrad.h"
#include "sgd.h"

namespace ort_optim {
namespace {

template <class... Listed>
struct List {
  // Calls `visit(tag, number)` for each.
  template <class Visit>
  static void each(Visit visit) {
    int number = 0;
    (visit(Tag<Listed>(), number++), ...);
  }
};

using Rules = List<Adagrad, RowwiseAdagrad, Ensemble, Adam, AdamW, PartialRowwiseAdam, Sgd, Counter,
                   CowClip, GlobalDecay, OrtAdamW>;

// Calls `visit(rule, weight)` with the task's options, and a value of its weights' type.
template <class Visit>
void with_rule(const UpdateTask& task, Visit visit) {
  Rules::each([&](auto tag, int number) {
    if (number != task.rule) return;
    typename decltype(tag)::type rule;
    memcpy(&rule, task.rule_options, sizeof rule);
    if (task.weight_type == Type::kHalf) return visit(rule, Half());
    if (task.weight_type == Type::kBFloat) return visit(rule, BFloat());
    return visit(rule, float());
  });
}

template <class Visit>
void with_kernel(const UpdateTask& task, Visit visit) {
  with_rule(task, [&](const auto& rule, auto w) { rule.template with_kernel<decltype(w)>(visit); });
}

template <class Visit>
void with_sweep(const UpdateTask& task, Visit visit) {
  with_rule(task, [&](const auto& rule, auto w) { rule.template with_sweep<decltype(w)>(visit); });
}

}  // namespace
}  // namespace ort_optim
