// Each update rule, written once for every CPU instruction set and for CUDA.
//
// A rule prepares its scalars when constructed, and `apply` updates one span of elements. The
// `Team` that does so is one CPU thread, or a group of CUDA lanes:
//
//   team.each(width, f)   calls f(at) for every pack of columns
//   team.sum(width, f)    adds up what those calls return, and gives every member the total
//   team.write(p, value)  stores a per-row value that every member has read
//
// `at.load(p)` and `at.store(p, x)` move the pack's columns of `p`, as float32. Packs support
// arithmetic, `root` and `clamp`, which must be declared before this file is included.
#pragma once

#include <cmath>
#include <type_traits>

#include "rounding.h"
#include "tasks.h"

namespace ort_optim {
namespace {

constexpr float kSmallestEps = 1e-19f;  // See rules/base.py.

// A row of a parameter or, for an elementwise rule on a dense gradient, any run of its elements.
struct Span {
  int64_t row, first, width;
  const float* grad;
};

// Reads the gradient: unscaled, clipped, and negated to maximize.
class GradientReader {
 public:
  ORT_OPTIM_INLINE explicit GradientReader(const UpdateTask& task)
      : scale_((task.options.scaled ? *task.scale : 1) * (task.options.maximize ? -1 : 1)),
        limit_(task.options.clip_value) {}

  template <class At>
  ORT_OPTIM_INLINE auto operator()(At at, const Span& span) const {
    const auto g = at.load(span.grad) * scale_;
    return limit_ > 0 ? clamp(g, limit_) : g;
  }

 private:
  float scale_, limit_;
};

// Keeps the random draws of a step's writes apart, numbered as in graph/update.py.
enum Stream : uint32_t { kWeightStream = 0, kSlowStream = 2, kSweepStream = 3 };

// A parameter-shaped tensor of any storage type.
template <class T>
class Stored {
 public:
  ORT_OPTIM_INLINE Stored(const UpdateTask& task, void* data, Stream stream = kWeightStream)
      : data_(static_cast<T*>(data)),
        stochastic_(kNarrow && task.options.stochastic),
        key_(stochastic_ ? random_key(task, stream) : 0) {}

  template <class At>
  ORT_OPTIM_INLINE auto load(At at, const Span& span) const {
    return at.load(data_ + span.first);
  }

  template <class At, class Pack>
  ORT_OPTIM_INLINE void store(At at, const Span& span, Pack x) const {
    if constexpr (kNarrow) {
      if (stochastic_) x = at.round_at_random(T{}, x, key_ + static_cast<uint32_t>(span.first));
    }
    at.store(data_ + span.first, x);
  }

  template <class Team>
  ORT_OPTIM_INLINE void prefetch(Team team, const Span& span) const {
    team.prefetch(data_ + span.first, span.width);
  }

 private:
  static constexpr bool kNarrow = !std::is_same_v<T, float>;
  T* data_;
  bool stochastic_;
  uint32_t key_;
};

template <class W>
class Adagrad {
 public:
  static constexpr bool kRowwise = false;

  ORT_OPTIM_INLINE explicit Adagrad(const UpdateTask& task)
      : gradient_(task),
        w_(task, task.weights),
        sum_(task, task.state[0]),
        lr_(*task.learning_rate / (1 + static_cast<float>(*task.step - 1) * task.options.lr_decay)),
        eps_(fmaxf(task.options.eps, kSmallestEps)),
        weight_decay_(task.options.weight_decay) {}

  template <class Team>
  ORT_OPTIM_INLINE void apply(Team team, const Span& span) const {
    team.each(span.width, [&](auto at) {
      const auto w = w_.load(at, span);
      const auto g = gradient_(at, span) + weight_decay_ * w;
      const auto s = sum_.load(at, span) + g * g;
      sum_.store(at, span, s);
      w_.store(at, span, w - lr_ * (g / (root(s) + eps_)));
    });
  }

  template <class Team>
  ORT_OPTIM_INLINE void prefetch(Team team, const Span& span) const {
    w_.prefetch(team, span);
    sum_.prefetch(team, span);
  }

 private:
  GradientReader gradient_;
  Stored<W> w_;
  Stored<float> sum_;
  float lr_, eps_, weight_decay_;
};

template <class W>
class RowwiseAdagrad {
 public:
  static constexpr bool kRowwise = true;

  ORT_OPTIM_INLINE explicit RowwiseAdagrad(const UpdateTask& task)
      : w_(task, task.weights),
        gradient_(task),
        sum_(static_cast<float*>(task.state[0])),
        lr_(*task.learning_rate),
        eps_(fmaxf(task.options.eps, kSmallestEps)),
        l2_(task.options.decoupled ? 0 : task.options.weight_decay),
        keep_(task.options.decoupled ? 1 - lr_ * task.options.weight_decay : 1),
        max_norm_(task.options.max_norm),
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

 protected:
  // Updates the accumulator, and calls `finish(at, w)` with the new weights.
  template <class Team, class Finish>
  ORT_OPTIM_INLINE void update(Team team, const Span& span, Finish finish) const {
    const auto h = [&](auto at) {
      const auto g = gradient_(at, span);
      return l2_ > 0 ? g + l2_ * w_.load(at, span) : g;
    };
    const float before = sum_[span.row];
    // Dividing before squaring keeps the mean finite whenever each square is.
    const float s = before + team.sum(span.width, [&](auto at) { return square(h(at) * share_); });
    team.write(sum_ + span.row, s);

    const float step = lr_ / (root(s) + eps_);
    const auto moved = [&](auto at) { return keep_ * w_.load(at, span) - step * h(at); };
    if (max_norm_ > 0) {
      const float norm = root(team.sum(span.width, [&](auto at) { return square(moved(at)); }));
      const float shrink = norm > max_norm_ ? max_norm_ / norm : 1;
      team.each(span.width, [&](auto at) { finish(at, moved(at) * shrink); });
    } else {
      team.each(span.width, [&](auto at) { finish(at, moved(at)); });
    }
  }

  Stored<W> w_;

 private:
  template <class Pack>
  static ORT_OPTIM_INLINE Pack square(Pack x) {
    return x * x;
  }

  GradientReader gradient_;
  float* sum_;
  float lr_, eps_, l2_, keep_, max_norm_, share_;
};

// The ensemble's two moves: average `w` into the slow copy, and swap that in. Returns the weights.
template <class S, class At, class Pack>
ORT_OPTIM_INLINE Pack blend(const Stored<S>& slow, At at, const Span& span, Pack w, bool average,
                            float k, bool swap) {
  if (average) slow.store(at, span, k * slow.load(at, span) + (1 - k) * w);
  return swap ? slow.load(at, span) : w;
}

// Modes "counter" and "iteration".
template <class W, class S>
class Ensemble : RowwiseAdagrad<W> {
 public:
  static constexpr bool kRowwise = true;

  ORT_OPTIM_INLINE explicit Ensemble(const UpdateTask& task)
      : RowwiseAdagrad<W>(task),
        slow_(task, task.state[1], kSlowStream),
        counter_(static_cast<int64_t*>(task.state[2])),
        options_(task.options),
        t_(*task.step),
        last_average_(t_ - t_ % options_.step_ema),
        last_swap_(t_ - t_ % options_.step_swap) {}

  template <class Team>
  ORT_OPTIM_INLINE void apply(Team team, const Span& span) const {
    const int64_t c = counter_[span.row];
    const bool counting = options_.mode == Mode::kCounter;
    const int64_t n = counting ? c + 1 : t_;
    const bool started = n > options_.step_start;
    const bool average = (counting ? n % options_.step_ema == 0 : c < last_average_) &&
                         (started || options_.warm_start);
    const bool swap = (counting ? n % options_.step_swap == 0 : c < last_swap_) && started;
    if (average || swap) {
      const float k = started ? options_.ema_decay : 0;
      this->update(team, span, [&](auto at, auto w) {
        this->w_.store(at, span, blend(slow_, at, span, w, average, k, swap));
      });
    } else {
      RowwiseAdagrad<W>::apply(team, span);
    }
    team.write(counter_ + span.row, n);
  }

  template <class Team>
  ORT_OPTIM_INLINE void prefetch(Team team, const Span& span) const {
    RowwiseAdagrad<W>::prefetch(team, span);
    team.prefetch(counter_ + span.row, 1);
  }

 private:
  Stored<S> slow_;
  int64_t* counter_;
  Options options_;
  int64_t t_, last_average_, last_swap_;
};

// Mode "table": a pass over all elements, ahead of plain rowwise Adagrad.
template <class W, class S>
class Sweep {
 public:
  ORT_OPTIM_INLINE explicit Sweep(const UpdateTask& task)
      : w_(task, task.weights, kSweepStream),
        slow_(task, task.state[1], kSlowStream),
        average_(*task.step % task.options.step_ema == 0),
        swap_(*task.step % task.options.step_swap == 0),
        k_(*task.step > task.options.step_start ? task.options.ema_decay : 0) {}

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

template <class W>
class AdamW {
 public:
  static constexpr bool kRowwise = false;

  ORT_OPTIM_INLINE explicit AdamW(const UpdateTask& task)
      : gradient_(task),
        w_(task, task.weights),
        m_(task, task.state[0]),
        v_(task, task.state[1]),
        b1_(*task.momentum),
        b2_(task.options.beta2),
        eps_(fmaxf(task.options.eps, kSmallestEps)),
        keep_(1 - *task.learning_rate * task.options.weight_decay),
        step_(*task.learning_rate / correction(b1_, *task.step)),
        unbias_(1 / sqrtf(correction(b2_, *task.step))) {}

  template <class Team>
  ORT_OPTIM_INLINE void apply(Team team, const Span& span) const {
    team.each(span.width, [&](auto at) {
      const auto w = w_.load(at, span);
      const auto g = gradient_(at, span);
      const auto m = b1_ * m_.load(at, span) + (1 - b1_) * g;
      const auto v = b2_ * v_.load(at, span) + (1 - b2_) * g * g;
      m_.store(at, span, m);
      v_.store(at, span, v);
      w_.store(at, span, keep_ * w - step_ * (m / (root(v) * unbias_ + eps_)));
    });
  }

  template <class Team>
  ORT_OPTIM_INLINE void prefetch(Team team, const Span& span) const {
    w_.prefetch(team, span);
    m_.prefetch(team, span);
    v_.prefetch(team, span);
  }

 private:
  // 1 - beta^t, without the cancellation.
  static ORT_OPTIM_INLINE float correction(float beta, int64_t t) {
    return -expm1f(static_cast<float>(t) * logf(beta));
  }

  GradientReader gradient_;
  Stored<W> w_;
  Stored<float> m_, v_;
  float b1_, b2_, eps_, keep_, step_, unbias_;
};

template <class W>
class Sgd {
 public:
  static constexpr bool kRowwise = false;

  ORT_OPTIM_INLINE explicit Sgd(const UpdateTask& task)
      : gradient_(task),
        w_(task, task.weights),
        buffer_(task, task.state[0]),
        buffered_(task.options.buffered),
        nesterov_(task.options.nesterov),
        lr_(*task.learning_rate),
        momentum_(*task.momentum),
        undamped_(*task.step == 1 ? 1 : 1 - task.options.dampening),
        weight_decay_(task.options.weight_decay) {}

  template <class Team>
  ORT_OPTIM_INLINE void apply(Team team, const Span& span) const {
    team.each(span.width, [&](auto at) {
      const auto w = w_.load(at, span);
      auto g = gradient_(at, span) + weight_decay_ * w;
      if (buffered_) {
        const auto b = momentum_ * buffer_.load(at, span) + undamped_ * g;
        buffer_.store(at, span, b);
        g = nesterov_ ? g + momentum_ * b : b;
      }
      w_.store(at, span, w - lr_ * g);
    });
  }

  template <class Team>
  ORT_OPTIM_INLINE void prefetch(Team team, const Span& span) const {
    w_.prefetch(team, span);
    if (buffered_) buffer_.prefetch(team, span);
  }

 private:
  GradientReader gradient_;
  Stored<W> w_;
  Stored<float> buffer_;
  bool buffered_, nesterov_;
  float lr_, momentum_, undamped_, weight_decay_;
};

template <class T>
struct Tag {
  using type = T;
};

// Calls `visit(Tag<Rule<weight type, slow type>>())` for the task's types.
template <template <class, class> class Chosen, class Visit>
void with_types(const UpdateTask& task, Visit visit) {
  const auto with_weights = [&](auto weight) {
    using W = decltype(weight);
    if (task.slow_type == Type::kBFloat) return visit(Tag<Chosen<W, BFloat>>());
    return visit(Tag<Chosen<W, float>>());
  };
  if (task.weight_type == Type::kHalf) return with_weights(Half());
  if (task.weight_type == Type::kBFloat) return with_weights(BFloat());
  return with_weights(float());
}

template <template <class> class Plain>
struct WithoutSlow {
  template <class W, class>
  using type = Plain<W>;
};

// Calls `visit` with the tag of the class that updates the task's touched rows.
template <class Visit>
void with_rule(const UpdateTask& task, Visit visit) {
  switch (task.rule) {
    case Rule::kAdagrad:
      return with_types<WithoutSlow<Adagrad>::type>(task, visit);
    case Rule::kAdamW:
      return with_types<WithoutSlow<AdamW>::type>(task, visit);
    case Rule::kSgd:
      return with_types<WithoutSlow<Sgd>::type>(task, visit);
    case Rule::kEnsemble:
      if (task.options.mode != Mode::kTable) return with_types<Ensemble>(task, visit);
      [[fallthrough]];
    case Rule::kRowwiseAdagrad:
      return with_types<WithoutSlow<RowwiseAdagrad>::type>(task, visit);
  }
}

}  // namespace
}  // namespace ort_optim
