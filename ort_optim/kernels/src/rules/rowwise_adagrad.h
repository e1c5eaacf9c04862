// The kernel of rules/rowwise_adagrad.py.
#pragma once

#include "common.h"

namespace ort_optim {
namespace {

struct RowwiseAdagrad : Rule<RowwiseAdagrad> {
  static constexpr const char* kName = "RowwiseAdagrad";
  static constexpr bool kRowwise = true;

  float eps, weight_decay, max_norm;
  bool decoupled;

  template <class Attributes>
  void read(const Attributes& attributes) {
    read_numbers(attributes);
    decoupled = attributes.choice("weight_decay_mode", {"l2", "decoupled"}, "l2");
  }

  template <class Attributes>
  void read_numbers(const Attributes& attributes) {
    eps = attributes.number("eps", 1e-8f);
    weight_decay = attributes.number("weight_decay", 0);
    max_norm = attributes.number("max_norm", 0);
  }

  Slots slots() const { return {{{"sum", Type::kFloat, true}}}; }

  template <class W>
  class Kernel {
   public:
    ORT_OPTIM_INLINE Kernel(const UpdateTask& task, const RowwiseAdagrad& options)
        : w_(task, task.weights),
          gradient_(task),
          sum_(static_cast<float*>(task.state[0])),
          lr_(*task.learning_rate),
          eps_(fmaxf(options.eps, kSmallestEps)),
          l2_(options.decoupled ? 0 : task.weight_decay(options.weight_decay)),
          keep_(options.decoupled ? 1 - lr_ * task.weight_decay(options.weight_decay) : 1),
          max_norm_(options.max_norm),
          share_(1 / sqrtf(static_cast<float>(task.width))) {}

    template <class Team>
    ORT_OPTIM_INLINE void apply(Team team, const Span& span) const {
      update(team, span, [&](auto at, auto w) { w_.store(at, span, w); });
    }

    template <class Team>
    ORT_OPTIM_INLINE void prefetch(Team team, const Span& span) const {
      w_.prefetch(team, span);
      team.prefetch(sum_ + span.row, 1);
    }

    // If `is_plain`, `apply` is also these three stages, so that many rows can share one root.
    ORT_OPTIM_INLINE bool is_plain() const {
      return !(l2_ > 0 || max_norm_ > 0 || gradient_.clips());
    }

    template <class Team>
    ORT_OPTIM_INLINE float accumulate(Team team, const Span& span) const {
      const float share = gradient_.scale() * share_;
      return sum_[span.row] +=
             team.sum(span.width, [&](auto at) { return square(at.load(span.grad) * share); });
    }

    template <class Pack>
    ORT_OPTIM_INLINE Pack rates(Pack sums) const {
      return lr_ / (root(sums) + eps_);
    }

    template <class Team>
    ORT_OPTIM_INLINE void move(Team team, const Span& span, float rate) const {
      team.each(span.width, [&](auto at) {
        w_.store(at, span,
                 keep_ * w_.load(at, span) - rate * (at.load(span.grad) * gradient_.scale()));
      });
    }

   protected:
    // Updates the accumulator, and calls `finish(at, w)` with the new weights.
    template <class Team, class Finish>
    ORT_OPTIM_INLINE void update(Team team, const Span& span, Finish finish) const {
      const float step = rate(team, span, mean_square(team, span));
      const auto moved = [&](auto at) { return keep_ * w_.load(at, span) - step * h(at, span); };
      limit(team, span, moved, finish);
    }

    template <class At>
    ORT_OPTIM_INLINE auto h(At at, const Span& span) const {
      const auto g = gradient_(at, span);
      return l2_ > 0 ? g + l2_ * w_.load(at, span) : g;
    }

    // Dividing before squaring keeps it finite whenever each square is.
    template <class Team>
    ORT_OPTIM_INLINE float mean_square(Team team, const Span& span) const {
      return team.sum(span.width, [&](auto at) { return square(h(at, span) * share_); });
    }

    // After adding that to the accumulator.
    template <class Team>
    ORT_OPTIM_INLINE float rate(Team team, const Span& span, float squares) const {
      const float s = sum_[span.row] + squares;
      team.write(sum_ + span.row, s);
      return lr_ / (root(s) + eps_);
    }

    template <class Team, class Moved, class Finish>
    ORT_OPTIM_INLINE void limit(Team team, const Span& span, Moved moved, Finish finish) const {
      if (max_norm_ > 0) {
        const float norm = root(team.sum(span.width, [&](auto at) { return square(moved(at)); }));
        const float shrink = norm > max_norm_ ? max_norm_ / norm : 1;
        team.each(span.width, [&](auto at) { finish(at, moved(at) * shrink); });
      } else {
        team.each(span.width, [&](auto at) { finish(at, moved(at)); });
      }
    }

    Stored<W> w_;
    GradientReader gradient_;
    float* sum_;
    float lr_, eps_, l2_, keep_, max_norm_, share_;
  };
};

}  // namespace
}  // namespace ort_optim
