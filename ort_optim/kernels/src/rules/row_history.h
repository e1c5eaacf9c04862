// The kernel of the three rules in rules/row_history.py.
#pragma once

#include "rowwise_adagrad.h"

namespace ort_optim {
namespace {

struct RowHistory : Rule<RowHistory> {
  static constexpr bool kRowwise = true;
  enum class Kind { kCounter, kCowClip, kGlobal };

  RowwiseAdagrad rowwise;
  Kind kind;
  bool adagradw;
  float halflife, coefficient, lower_bound;
  int64_t start;  // adjustment_iter, or start_iter.

  Slots slots() const {
    Slots slots = rowwise.slots();
    slots[1] = {"prev_iter", Type::kInt64, true};
    if (kind != Kind::kGlobal) slots[2] = {"row_counter", Type::kFloat, true};
    return slots;
  }

  template <class W>
  class Kernel : RowwiseAdagrad::Kernel<W> {
   public:
    ORT_OPTIM_INLINE Kernel(const UpdateTask& task, const RowHistory& options)
        : RowwiseAdagrad::Kernel<W>(task, options.rowwise),
          last_(static_cast<int64_t*>(task.state[1])),
          count_(static_cast<float*>(task.state[2])),
          kind_(options.kind),
          adagradw_(options.adagradw),
          decoupled_(options.rowwise.decoupled),
          decay_(task.weight_decay(options.rowwise.weight_decay)),
          halflife_(options.halflife),
          coefficient_(options.coefficient),
          lower_bound_(options.lower_bound),
          start_(options.start),
          t_(task.own_step()) {}

    template <class Team>
    ORT_OPTIM_INLINE void apply(Team team, const Span& span) const {
      const int64_t last = last_[span.row];
      const float gap = last ? fmaxf(static_cast<float>(t_ - last), 1) : 1;
      const float squares = this->mean_square(team, span), lr = this->lr_, kept = 1 - lr * decay_;
      float rate = this->rate(team, span, squares), keep = 1;
      const float count = kind_ == Kind::kGlobal ? 0 : counted(team, span, gap);
      if (kind_ == Kind::kGlobal) {
        keep = kept * fmaxf(powf(kept, gap - 1), lower_bound_);
      } else if (kind_ == Kind::kCowClip) {
        const auto w = [&](auto at) { return square(this->w_.load(at, span)); };
        const float most =
            count * fmaxf(coefficient_ * root(team.sum(span.width, w)), lower_bound_);
        if (const float norm = root(squares) / this->share_; norm > most) rate *= most / norm;
        keep = 1 - (decoupled_ ? lr : rate) * decay_;
      } else if (t_ > start_ && adagradw_) {
        const float missed = powf(kept, fminf(gap, static_cast<float>(t_ - start_)) - 1);
        rate *= missed * (halflife_ < 0 ? root(count) : 1);
        keep = kept * missed;
      } else if (t_ > start_) {
        keep = 1 - (decoupled_ ? lr : rate) * decay_ * (halflife_ > 0 ? halflife_ / count : 1);
      }
      const auto moved = [&](auto at) {
        return keep * this->w_.load(at, span) - rate * this->gradient_(at, span);
      };
      this->limit(team, span, moved, [&](auto at, auto w) { this->w_.store(at, span, w); });
      team.write(last_ + span.row, kind_ == Kind::kGlobal && t_ < start_ ? last : t_);
    }

    template <class Team>
    ORT_OPTIM_INLINE void prefetch(Team team, const Span& span) const {
      RowwiseAdagrad::Kernel<W>::prefetch(team, span);
      team.prefetch(last_ + span.row, 1);
      if (kind_ != Kind::kGlobal) team.prefetch(count_ + span.row, 1);
    }

   private:
    template <class Team>
    ORT_OPTIM_INLINE float counted(Team team, const Span& span, float gap) const {
      const float left = halflife_ > 0 ? exp2f(-gap / halflife_) : -halflife_;
      const float count = count_[span.row] * left + 1;
      team.write(count_ + span.row, count);
      return count;
    }

    int64_t* last_;
    float* count_;
    Kind kind_;
    bool adagradw_, decoupled_;
    float decay_, halflife_, coefficient_, lower_bound_;
    int64_t start_, t_;
  };
};

struct Counter : RowHistory {
  static constexpr const char* kName = "UpdateCounterRowwiseAdagrad";

  template <class Attributes>
  void read(const Attributes& attributes) {
    const int mode = attributes.choice("weight_decay_mode", {"l2", "decoupled", "adagradw"}, "l2");
    rowwise.read_numbers(attributes);
    kind = Kind::kCounter, rowwise.decoupled = mode > 0, adagradw = mode == 2;
    halflife = static_cast<float>(attributes.integer("counter_halflife", -1, /*at_least=*/-1));
    start = attributes.integer("adjustment_iter", -1, /*at_least=*/-1);
  }
};

struct CowClip : RowHistory {
  static constexpr const char* kName = "UpdateCowClipRowwiseAdagrad";

  template <class Attributes>
  void read(const Attributes& attributes) {
    rowwise.read(attributes);
    kind = Kind::kCowClip;
    halflife = static_cast<float>(attributes.integer("counter_halflife", -1, /*at_least=*/-1));
    coefficient = attributes.number("weight_norm_coefficient", 1);
    lower_bound = attributes.number("lower_bound", 1e-5f);
  }
};

struct GlobalDecay : RowHistory {
  static constexpr const char* kName = "UpdateGlobalDecayRowwiseAdagrad";

  template <class Attributes>
  void read(const Attributes& attributes) {
    rowwise.read_numbers(attributes);
    kind = Kind::kGlobal, rowwise.decoupled = true;
    lower_bound = attributes.number("lower_bound", 0);
    start = attributes.integer("start_iter", 0, /*at_least=*/0);
  }
};

}  // namespace
}  // namespace ort_optim
