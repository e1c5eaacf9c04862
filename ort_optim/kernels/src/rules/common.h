// What the rules share. Each is one header, written once for every CPU instruction set and CUDA.
//
// A rule is a struct of its options, with `kName`, the name of its operator; `read`, which takes
// the options from a node's attributes; `slots`, its state; and `Kernel<W>`. A kernel prepares its
// scalars when constructed, and `apply` updates one span of elements. The `Team` that does so is
// one CPU thread, or a group of CUDA lanes:
//
//   team.each(width, f)   calls f(at) for every pack of columns
//   team.sum(width, f)    adds up what those calls return, and gives every member the total
//   team.write(p, value)  stores a per-row value that every member has read
//
// `at.load(p)` and `at.store(p, x)` move the pack's columns of `p`, as float32. Packs support
// arithmetic, `root` and `clamp`, which a backend declares before it includes a rule.
#pragma once

#include <cmath>
#include <type_traits>

#include "../rounding.h"
#include "../tasks.h"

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
  ORT_OPTIM_INLINE explicit GradientReader(const UpdateTask& task, bool maximize = false)
      : scale_((task.options.scaled ? *task.scale : 1) * (maximize ? -1 : 1)),
        limit_(task.options.clip_value) {}

  template <class At>
  ORT_OPTIM_INLINE auto operator()(At at, const Span& span) const {
    const auto g = at.load(span.grad) * scale_;
    return limit_ > 0 ? clamp(g, limit_) : g;
  }

  ORT_OPTIM_INLINE float scale() const { return scale_; }
  ORT_OPTIM_INLINE bool clips() const { return limit_ > 0; }

 private:
  float scale_, limit_;
};

// A parameter-shaped tensor of any storage type. `stream` keeps the random draws of a step's writes
// apart: 0 for the weights, then one for each slot, then one for a sweep's weights.
template <class T>
class Stored {
 public:
  ORT_OPTIM_INLINE Stored(const UpdateTask& task, void* data, uint32_t stream = 0)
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

template <class Pack>
ORT_OPTIM_INLINE Pack square(Pack x) {
  return x * x;
}

// 1 - beta^t, without the cancellation.
ORT_OPTIM_INLINE float bias_correction(float beta, int64_t t) {
  return -expm1f(static_cast<float>(t) * logf(beta));
}

// A kernel that takes its options from the task.
template <class Options, class Kernel>
struct Configured : Kernel {
  static constexpr bool kRowwise = Options::kRowwise;

  ORT_OPTIM_INLINE explicit Configured(const UpdateTask& task) : Kernel(task, options(task)) {}

 private:
  static ORT_OPTIM_INLINE Options options(const UpdateTask& task) {
    Options result;
    memcpy(&result, task.rule_options, sizeof result);
    return result;
  }
};

template <class T>
struct Tag {
  using type = T;
};

// The base of every rule. A rule hides the members that do not suit it.
template <class Self>
struct Rule {
  // Whether a span must be a whole row.
  static constexpr bool kRowwise = false;

  // Calls `visit` with the tag of what updates the touched rows, for weights of type `W`.
  template <class W, class Visit>
  void with_kernel(Visit visit) const {
    visit(Tag<Configured<Self, typename Self::template Kernel<W>>>());
  }

  // Likewise for a pass over all elements that comes first, on the steps that its `due()` picks.
  template <class W, class Visit>
  void with_sweep(Visit) const {}
};

}  // namespace
}  // namespace ort_optim
