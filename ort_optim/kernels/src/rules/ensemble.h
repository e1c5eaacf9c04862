// The kernels of rules/ensemble.py.
#pragma once

#include "rowwise_adagrad.h"

namespace ort_optim {
namespace {

struct Ensemble : Rule<Ensemble> {
  static constexpr const char* kName = "EnsembleRowwiseAdagrad";
  static constexpr bool kRowwise = true;
  static constexpr uint32_t kSlowStream = 2, kSweepStream = 3;
  enum class Mode { kCounter, kIteration, kTable };

  RowwiseAdagrad rowwise;
  Mode mode;
  float ema_decay;
  int64_t step_ema, step_swap, step_start;
  bool warm_start, narrow;

  template <class Attributes>
  void read(const Attributes& attributes) {
    rowwise.read(attributes);
    mode = Mode(attributes.choice("mode", {"counter", "iteration", "table"}, "iteration"));
    ema_decay = attributes.number("ema_decay", 0.6f);
    step_ema = attributes.integer("step_ema", 10000, /*at_least=*/1);
    step_swap = attributes.integer("step_swap", 10000, /*at_least=*/1);
    step_start = attributes.integer("step_start", 0, /*at_least=*/0);
    warm_start = attributes.flag("warm_start", true);
    narrow = attributes.choice("slow_dtype", {"float32", "bfloat16"}, "float32");
  }

  Slots slots() const {
    Slots slots = rowwise.slots();
    slots[1] = {"slow", narrow ? Type::kBFloat : Type::kFloat};
    if (mode != Mode::kTable) slots[2] = {"counter", Type::kInt64, true};
    return slots;
  }

  template <class W, class Visit>
  void with_kernel(Visit visit) const {
    if (mode == Mode::kTable) return visit(Tag<Configured<Ensemble, Plain<W>>>());
    if (narrow) return visit(Tag<Configured<Ensemble, PerRow<W, BFloat>>>());
    return visit(Tag<Configured<Ensemble, PerRow<W, float>>>());
  }

  template <class W, class Visit>
  void with_sweep(Visit visit) const {
    if (mode != Mode::kTable) return;
    if (narrow) return visit(Tag<Configured<Ensemble, Sweep<W, BFloat>>>());
    return visit(Tag<Configured<Ensemble, Sweep<W, float>>>());
  }

  // The two moves: average `w` into the slow copy, and swap that in. Returns the weights.
  template <class S, class At, class Pack>
  static ORT_OPTIM_INLINE Pack blend(const Stored<S>& slow, At at, const Span& span, Pack w,
                                     bool average, float k, bool swap) {
    if (average) slow.store(at, span, k * slow.load(at, span) + (1 - k) * w);
    return swap ? slow.load(at, span) : w;
  }

  template <class W>
  struct Plain : RowwiseAdagrad::Kernel<W> {
    ORT_OPTIM_INLINE Plain(const UpdateTask& task, const Ensemble& options)
        : RowwiseAdagrad::Kernel<W>(task, options.rowwise) {}
  };

  // Modes "counter" and "iteration".
  template <class W, class S>
  class PerRow : Plain<W> {
   public:
    ORT_OPTIM_INLINE PerRow(const UpdateTask& task, const Ensemble& options)
        : Plain<W>(task, options),
          slow_(task, task.state[1], kSlowStream),
          counter_(static_cast<int64_t*>(task.state[2])),
          counting_(options.mode == Mode::kCounter),
          warm_start_(options.warm_start),
          ema_decay_(options.ema_decay),
          step_ema_(options.step_ema),
          step_swap_(options.step_swap),
          step_start_(options.step_start),
          t_(*task.step),
          last_average_(t_ - t_ % step_ema_),
          last_swap_(t_ - t_ % step_swap_) {}

    template <class Team>
    ORT_OPTIM_INLINE void apply(Team team, const Span& span) const {
      const int64_t c = counter_[span.row];
      const int64_t n = counting_ ? c + 1 : t_;
      const bool started = n > step_start_;
      const bool average =
          (counting_ ? n % step_ema_ == 0 : c < last_average_) && (started || warm_start_);
      const bool swap = (counting_ ? n % step_swap_ == 0 : c < last_swap_) && started;
      if (average || swap) {
        const float k = started ? ema_decay_ : 0;
        this->update(team, span, [&](auto at, auto w) {
          this->w_.store(at, span, blend(slow_, at, span, w, average, k, swap));
        });
      } else {
        Plain<W>::apply(team, span);
      }
      team.write(counter_ + span.row, n);
    }

    template <class Team>
    ORT_OPTIM_INLINE void prefetch(Team team, const Span& span) const {
      Plain<W>::prefetch(team, span);
      team.prefetch(counter_ + span.row, 1);
    }

   private:
    Stored<S> slow_;
    int64_t* counter_;
    bool counting_, warm_start_;
    float ema_decay_;
    int64_t step_ema_, step_swap_, step_start_, t_, last_average_, last_swap_;
  };

  // Mode "table": a pass over all elements, ahead of plain rowwise Adagrad.
  template <class W, class S>
  class Sweep {
   public:
    ORT_OPTIM_INLINE Sweep(const UpdateTask& task, const Ensemble& options)
        : w_(task, task.weights, kSweepStream),
          slow_(task, task.state[1], kSlowStream),
          average_(*task.step % options.step_ema == 0),
          swap_(*task.step % options.step_swap == 0),
          k_(*task.step > options.step_start ? options.ema_decay : 0) {}

    ORT_OPTIM_INLINE bool due() const { return average_ || swap_; }

    template <class Team>
    ORT_OPTIM_INLINE void apply(Team team, const Span& span) const {
      team.each(span.width, [&](auto at) {
        const auto w = blend(slow_, at, span, w_.load(at, span), average_, k_, swap_);
        if (swap_) w_.store(at, span, w);
      });
    }

    template <class Team>
    ORT_OPTIM_INLINE void prefetch(Team team, const Span& span) const {
      w_.prefetch(team, span);
      slow_.prefetch(team, span);
    }

   private:
    Stored<W> w_;
    Stored<S> slow_;
    bool average_, swap_;
    float k_;
  };
};

}  // namespace
}  // namespace ort_optim
