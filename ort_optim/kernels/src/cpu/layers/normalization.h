// Batch, layer and RMS normalization, and their gradients.
#pragma once

#include <cmath>

#include "../../operators.h"
#include "../checks.h"

namespace ort_optim::cpu {

// With batch statistics, and then a clip. A gradient also takes the mean, the variance and `g`.
template <bool kGradient>
class BatchNorm : public Operator {
 public:
  explicit BatchNorm(const Attributes& attributes) {
    channel_.epsilon = attributes.number("epsilon", 1e-5f);
    channel_.low = attributes.number("low", -INFINITY);
    channel_.high = attributes.number("high", INFINITY);
    channel_.open = attributes.flag("open", false);
  }

  void compute(Node& node) const override {
    const Tensor x = node.input("x");
    if (x.shape.rank < 2 || !x.shape.size())
      x.refuse("needs a batch of channels, not " + x.shape.text());
    const int64_t channels = x.shape.sizes[1], size = x.shape.width() / channels;
    const Shape each = Shape::of({channels}), statistic = Shape::of({1, channels, 1});
    const float* values = x.as<float>();
    const float* scale = node.input("scale").shaped(each).as<float>();
    const float* bias = node.input("bias").shaped(each).as<float>();
    const float *mean = nullptr, *variance = nullptr, *g = nullptr;
    if (kGradient) {
      mean = node.input("mean").shaped(statistic).as<float>();
      variance = node.input("variance").shaped(statistic).as<float>();
      g = node.input("g").shaped(x.shape).as<float>();
    }
    float* result = node.output<float>(x.shape);
    float* first = node.output<float>(kGradient ? each : statistic);
    float* second = node.output<float>(kGradient ? each : statistic);
    in_pieces(node.queue(), channels, ceil_div(kGrain, x.shape.rows() * size),
              [&](int64_t, int64_t begin, int64_t end) {
                Channel c = channel_;
                c.images = x.shape.rows(), c.stride = channels * size, c.size = size;
                for (int64_t i = begin, at = begin * size; i < end; ++i, at += size) {
                  c.scale = scale[i], c.bias = bias[i];
                  if (kGradient) {
                    maths->layers.batch_norm_gradient(c, g + at, values + at, mean[i], variance[i],
                                                      result + at, first + i, second + i);
                  } else {
                    maths->layers.batch_norm(c, values + at, result + at, first + i, second + i);
                  }
                }
              });
  }

 private:
  Channel channel_{};
};

// Over the last axis; RMSNorm unless `kCentered`. A gradient takes `g` in place of any bias, gives
// the gradients of the scale and of a bias too, and ends with a workspace.
template <bool kGradient, bool kCentered>
class LayerNorm : public Operator {
 public:
  explicit LayerNorm(const Attributes& attributes)
      : epsilon_(attributes.number("epsilon", 1e-5f)) {}

  void compute(Node& node) const override {
    const Tensor x = node.input("x");
    const int64_t width = x.shape.rank ? x.shape.sizes[x.shape.rank - 1] : 0;
    if (!width) x.refuse("has no last axis to normalize");
    const Shape row = Shape::of({width});
    const int64_t rows = x.shape.size() / width,
                  grain = std::max(ceil_div(kGrain, width), ceil_div(rows, 64));
    const float* values = x.as<float>();
    const float* scale = node.input("scale").shaped(row).as<float>();
    const std::optional<Tensor> third = kGradient ? node.input("g") : node.optional("bias", 0, 2);
    const float* other = third ? third->shaped(kGradient ? x.shape : row).as<float>() : nullptr;
    const Normalized normalized{scale, other, width, epsilon_, kCentered};
    float* result = node.output<float>(x.shape);
    if (!kGradient) {
      return in_pieces(node.queue(), rows, grain, [&](int64_t, int64_t begin, int64_t end) {
        maths->layers.layer_norm(normalized, end - begin, values + begin * width,
                                 result + begin * width);
      });
    }
    float* const totals[] = {node.output<float>(row), node.output<float>(row)};
    const int64_t pieces = ceil_div(rows, grain);
    float* sums = node.output<float>(Shape::of({2 * pieces * width}));
    std::fill_n(sums, 2 * pieces * width, 0.0f);
    in_pieces(node.queue(), rows, grain, [&](int64_t piece, int64_t begin, int64_t end) {
      const int64_t at = begin * width;
      maths->layers.layer_norm_gradient(normalized, end - begin, other + at, values + at,
                                        result + at, sums + 2 * piece * width);
    });
    for (float* total : totals) std::fill_n(total, width, 0.0f);
    for (int64_t part = 0; part < 2 * pieces; ++part) {
      for (int64_t i = 0; i < width; ++i) totals[part % 2][i] += sums[part * width + i];
    }
  }

 private:
  float epsilon_;
};

}  // namespace ort_optim::cpu
