// The kernels of rules/adam.py, which differ in where weight decay and `eps` go.
#pragma once

#include "common.h"

namespace ort_optim {
namespace {

template <bool kDecoupled>
struct AnyAdam : Rule<AnyAdam<kDecoupled>> {
  static constexpr const char* kName = kDecoupled ? "AdamW" : "UpdateAdam";

  float beta2, eps, weight_decay;
  bool maximize, as_ort;

  template <class Attributes>
  void read(const Attributes& attributes) {
    beta2 = attributes.number("beta2", 0.999f);
    eps = attributes.number("eps", 1e-8f);
    weight_decay = attributes.number("weight_decay", kDecoupled ? 0.01f : 0);
    maximize = attributes.flag("maximize", false);
  }

  Slots slots() const { return {{{"exp_avg"}, {"exp_avg_sq"}}}; }

  template <class W>
  class Kernel {
   public:
    ORT_OPTIM_INLINE Kernel(const UpdateTask& task, const AnyAdam& options)
        : gradient_(task, options.maximize),
          w_(task, task.weights),
          m_(task, task.state[0]),
          v_(task, task.state[1]),
          b1_(*task.momentum),
          b2_(options.beta2),
          eps_(fmaxf(options.eps, kSmallestEps)),
          l2_(task.weight_decay(options.weight_decay)),
          keep_(kDecoupled ? 1 - *task.learning_rate * task.weight_decay(options.weight_decay) : 1),
          step_(*task.learning_rate / bias_correction(b1_, task.own_step())),
          unbias_(1 / sqrtf(bias_correction(b2_, task.own_step()))) {
      if (options.as_ort) eps_ *= unbias_, step_ *= keep_;
    }

    template <class Team>
    ORT_OPTIM_INLINE void apply(Team team, const Span& span) const {
      team.each(span.width, [&](auto at) {
        const auto w = w_.load(at, span);
        auto g = gradient_(at, span);
        if constexpr (!kDecoupled) g = g + l2_ * w;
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
    GradientReader gradient_;
    Stored<W> w_;
    Stored<float> m_, v_;
    float b1_, b2_, eps_, l2_, keep_, step_, unbias_;
  };
};

using Adam = AnyAdam<false>;
using AdamW = AnyAdam<true>;

struct OrtAdamW : AdamW {
  static constexpr const char* kName = "UpdateOrtAdamW";

  template <class Attributes>
  void read(const Attributes& attributes) {
    beta2 = attributes.number("beta2", 0.999f);
    eps = attributes.number("eps", 1e-6f);
    weight_decay = attributes.number("weight_decay", 0);
    maximize = attributes.flag("maximize", false), as_ort = true;
  }
};

}  // namespace
}  // namespace ort_optim
