// The loops of normalizations, activations and bags. Only maths.cpp includes this.
#pragma once

#include "../team.h"
#include "loops.h"

namespace ort_optim::cpu {
namespace {

// The sum of `body(at, first)` over a channel, in stretches short enough for float32.
template <class Body>
ORT_OPTIM_INLINE double channel_sum(const Channel& c, Body body) {
  constexpr int64_t kStretch = 4096;
  double sum = 0;
  for (int64_t image = 0; image < c.images; ++image) {
    for (int64_t from = 0; from < c.size; from += kStretch) {
      const int64_t first = image * c.stride + from;
      sum += Thread().sum(c.size - from < kStretch ? c.size - from : kStretch,
                          [&](auto at) { return body(at, first); });
    }
  }
  return sum;
}

template <class Body>
ORT_OPTIM_INLINE void channel_each(const Channel& c, Body body) {
  for (int64_t image = 0; image < c.images; ++image) {
    Thread().each(c.size, [&](auto at) { body(at, image * c.stride); });
  }
}

ORT_OPTIM_LOOP void batch_norm(const Channel& given, const float* x, float* y, float* mean,
                               float* variance) {
  const Channel c = given;
  const double count = static_cast<double>(c.images * c.size);
  const float center = *mean =
      channel_sum(c, [&](auto at, int64_t first) { return at.load(x + first); }) / count;
  *variance = channel_sum(c,
                          [&](auto at, int64_t first) {
                            const auto centered = at.load(x + first) - center;
                            return centered * centered;
                          }) /
              count;
  const float slope = c.scale / root(*variance + c.epsilon);
  channel_each(c, [&](auto at, int64_t first) {
    auto value = (at.load(x + first) - center) * slope + c.bias;
    value = value < c.low ? decltype(value){} + c.low : value;
    at.store(y + first, value > c.high ? decltype(value){} + c.high : value);
  });
}

ORT_OPTIM_LOOP void batch_norm_gradient(const Channel& given, const float* g, const float* x,
                                        float mean, float variance, float* dx, float* dscale,
                                        float* dbias) {
  const Channel c = given;
  const float deviation = root(variance + c.epsilon), slope = c.scale / deviation;
  const float low = c.open ? nextafterf(c.low, INFINITY) : c.low;
  // `dx` first holds the gradient behind the clip.
  const double sum = channel_sum(c, [&](auto at, int64_t first) {
    const auto value = (at.load(x + first) - mean) * slope + c.bias;
    const auto passed = ((value < low) | (value > c.high)) ? decltype(value){} : at.load(g + first);
    at.store(dx + first, passed);
    return passed;
  });
  const double moment = channel_sum(
      c, [&](auto at, int64_t first) { return at.load(dx + first) * (at.load(x + first) - mean); });
  *dbias = sum;
  *dscale = moment / deviation;
  const double count = static_cast<double>(c.images * c.size);
  const float shift = sum / count, tilt = moment / count / (variance + c.epsilon);
  channel_each(c, [&](auto at, int64_t first) {
    at.store(dx + first,
             (at.load(dx + first) - shift - (at.load(x + first) - mean) * tilt) * slope);
  });
}

// Calls `body(first, z, 1 / deviation)` for each row, where `z(at)` is the row standardized.
template <class Body>
ORT_OPTIM_INLINE void standardize(const Normalized& n, int64_t rows, const float* x, Body body) {
  for (int64_t first = 0; first < rows * n.width; first += n.width) {
    const auto value = [&](auto at) { return at.load(x + first); };
    const float mean = n.centered ? Thread().sum(n.width, value) / n.width : 0;
    const auto centered = [&](auto at) { return at.load(x + first) - mean; };
    const float squares =
        Thread().sum(n.width, [&](auto at) { return centered(at) * centered(at); });
    const float inverse = 1 / root(squares / n.width + n.epsilon);
    body(first, [&](auto at) { return centered(at) * inverse; }, inverse);
  }
}

ORT_OPTIM_LOOP void layer_norm(const Normalized& given, int64_t rows, const float* x, float* y) {
  const Normalized n = given;
  standardize(n, rows, x, [&](int64_t first, auto z, float) {
    Thread().each(n.width, [&](auto at) {
      const auto scale = at.load(n.scale);
      at.store(y + first, n.bias ? z(at) * scale + at.load(n.bias) : z(at) * scale);
    });
  });
}

ORT_OPTIM_LOOP void layer_norm_gradient(const Normalized& given, int64_t rows, const float* g,
                                        const float* x, float* dx, float* sums) {
  const Normalized n = given;
  standardize(n, rows, x, [&](int64_t first, auto z, float inverse) {
    const auto scaled = [&](auto at) { return at.load(g + first) * at.load(n.scale); };
    const float shift = n.centered ? Thread().sum(n.width, scaled) / n.width : 0;
    const float tilt = Thread().sum(n.width, [&](auto at) { return scaled(at) * z(at); }) / n.width;
    Thread().each(n.width, [&](auto at) {
      at.store(sums, at.load(sums) + at.load(g + first) * z(at));
      at.store(sums + n.width, at.load(sums + n.width) + at.load(g + first));
      at.store(dx + first, (scaled(at) - shift - z(at) * tilt) * inverse);
    });
  });
}

// 2^x for x <= 0, and 0 below 2^-100, so that no later product is subnormal.
template <class F>
ORT_OPTIM_INLINE F power_of_two(F x) {
  using U = std::conditional_t<std::is_same_v<F, float>, uint32_t, Words>;
  constexpr float kRounder = 0x1.8p23f;
  const F shifted = x + kRounder, r = (x - (shifted - kRounder)) * 0.69314718f;
  const F series =
      1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
  return x < -100 ? F{} : bit_cast<F>(bit_cast<U>(series) + (bit_cast<U>(shifted) << 23));
}

// e^x for x <= 0.
template <class F>
ORT_OPTIM_INLINE F exponential(F x) {
  return power_of_two(x * 1.44269504f);
}

// Calls `use(activation(v), its slope)`.
template <Activation kKind, class F, class Use>
ORT_OPTIM_INLINE void with_slope(F v, Use use) {
  if constexpr (kKind == Activation::kGelu) {
    // The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
    const F bell = power_of_two(v * v * -0.72134752f), t = 1 / (1 + 0.23164189f * (v < 0 ? -v : v));
    const F tail =
        0.5f * bell * t *
        (0.254829592f +
         t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    const F below = v < 0 ? tail : 1 - tail;
    use(v * below, below + v * bell * 0.39894228f);
  } else {
    // (1 + tanh(u)) / 2 is the sigmoid of 2u.
    constexpr bool kCubic = kKind == Activation::kTanhGelu;
    const F near = clamp(v, 1e3f),
            u = kCubic ? near * (1.59576912f + 0.07135482f * near * near) : v;
    const F small = exponential(u < 0 ? u : -u), large = 1 / (1 + small);
    const F sigmoid = u < 0 ? small * large : large, slope = small * large * large;
    if constexpr (kKind == Activation::kSigmoid) return use(sigmoid, slope);
    const F inner = kCubic ? near * (1.59576912f + 0.21406445f * near * near) : near;
    use(v * sigmoid, sigmoid + inner * slope);
  }
}

template <Activation kKind>
ORT_OPTIM_LOOP void activate_as(const Activating& given, int64_t begin, int64_t end) {
  const Activating a = given;
  if constexpr (kKind == Activation::kRelu) {
    // Its result serves as x too. Multiplying by a slope would make NaN of an infinite g.
    return Thread().each(end - begin, [&](auto at) {
      const auto x = at.load(a.x + begin), zero = decltype(x){};
      at.store(a.result + begin, a.g ? (x > 0 ? at.load(a.g + begin) : zero) : x < 0 ? zero : x);
    });
  }
  Thread().each(end - begin, [&](auto at) {
    with_slope<kKind>(at.load(a.x + begin), [&](auto y, auto slope) {
      const auto own = a.g ? slope * at.load(a.g + begin) : y;
      at.store(a.result + begin, a.gated ? own * at.load(a.gated + begin) : own);
      if (a.dgated) at.store(a.dgated + begin, y * at.load(a.g + begin));
    });
  });
}

void activate(const Activating& a, int64_t begin, int64_t end) {
  constexpr decltype(&activate) kLoops[] = {
      activate_as<Activation::kGelu>, activate_as<Activation::kTanhGelu>,
      activate_as<Activation::kSilu>, activate_as<Activation::kSigmoid>,
      activate_as<Activation::kRelu>};
  kLoops[static_cast<int>(a.kind)](a, begin, end);
}

// One row of a rotary embedding; `back`, of its gradient.
ORT_OPTIM_LOOP void rotate(int64_t half, bool back, const float* x, const float* cos,
                           const float* sin, float* y) {
  const float sign = back ? 1 : -1, *early = back ? sin + half : sin,
              *late = back ? sin : sin + half;
  Thread().each(half, [&](auto at) {
    const auto first = at.load(x), second = at.load(x + half);
    at.store(y, first * at.load(cos) + sign * second * at.load(early));
    at.store(y + half, second * at.load(cos + half) - sign * first * at.load(late));
  });
}

ORT_OPTIM_LOOP float cross_entropy(int64_t width, const float* x, int64_t label, float g,
                                   float* dx) {
  const float most = Thread().largest(width, [&](auto at) { return at.load(x); });
  const float sum = Thread().sum(width, [&](auto at) {
    const auto share = exponential(at.load(x) - most);
    if (dx) at.store(dx, share);
    return share;
  });
  if (dx) {
    Thread().each(width, [&, factor = g / sum](auto at) { at.store(dx, at.load(dx) * factor); });
    dx[label] -= g;
  }
  return logf(sum) - (x[label] - most);
}

// Of one row. Attention makes NaN of a row in which everything is masked, and then zeroes it.
ORT_OPTIM_LOOP void softmax_gradient(int64_t width, const float* y, const float* g, float* result) {
  const auto share = [&](auto at) { return at.load(y) >= 0 ? at.load(y) : decltype(at.load(y)){}; };
  const float mean = Thread().sum(width, [&](auto at) { return share(at) * at.load(g); });
  Thread().each(width, [&](auto at) { at.store(result, share(at) * (at.load(g) - mean)); });
}

template <class T, class At, int kWidth, int kPacks>
ORT_OPTIM_INLINE int64_t sum_columns(const Bags& b, int64_t begin, int64_t end, float* sum,
                                     int64_t column) {
  constexpr int64_t kAhead = 32;
  for (; column + kPacks * kWidth <= b.width; column += kPacks * kWidth) {
    const T* table = static_cast<const T*>(b.table) + column;
    decltype(At().load(sum)) packs[kPacks] = {};
    for (int64_t i = begin; i < end; ++i) {
      if (i + kAhead < b.entries)
        Thread().prefetch(table + b.indices[i + kAhead] * b.width, kPacks * kWidth);
      const float factor = b.weights ? b.weights[i] : 1;
#pragma GCC unroll 8
      for (int n = 0; n < kPacks; ++n)
        packs[n] += At{n * kWidth}.load(table + b.indices[i] * b.width) * factor;
    }
#pragma GCC unroll 8
    for (int n = 0; n < kPacks; ++n) At{column + n * kWidth}.store(sum, packs[n]);
  }
  return column;
}

ORT_OPTIM_LOOP void sum_bags(const Bags& given, int64_t first, int64_t last, float* sums,
                             int64_t step) {
  const Bags b = given;
  const auto add = [&](auto type) {
    using T = decltype(type);
    for (int64_t bag = first; bag < last; ++bag) {
      const int64_t begin = b.start(bag), end = b.start(bag + 1);
      float* sum = sums + bag * step;
      int64_t column = sum_columns<T, Wide, kLanes, 8>(b, begin, end, sum, 0);
      column = sum_columns<T, Wide, kLanes, 4>(b, begin, end, sum, column);
      column = sum_columns<T, Wide, kLanes, 1>(b, begin, end, sum, column);
      sum_columns<T, Single, 1, 1>(b, begin, end, sum, column);
    }
  };
  b.type == Type::kFloat ? add(float()) : b.type == Type::kHalf ? add(Half()) : add(BFloat());
}

}  // namespace
}  // namespace ort_optim::cpu
