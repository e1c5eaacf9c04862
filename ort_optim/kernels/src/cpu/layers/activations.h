// Activations and cross entropy, and their gradients.
#pragma once

#include <utility>

#include "../../operators.h"
#include "../checks.h"
#include "lookups.h"

namespace ort_optim::cpu {

inline Activation activation_of(const Attributes& attributes) {
  return static_cast<Activation>(
      attributes.choice("activation", {"gelu", "tanh gelu", "silu", "sigmoid", "relu"}, ""));
}

// Takes x; if `kGated`, what its activation is multiplied by; and `g` for a gradient.
template <bool kGradient, bool kGated>
class Activate : public Operator {
 public:
  explicit Activate(const Attributes& attributes)
      : kind_(kGated ? activation_of(attributes)
                     : static_cast<Activation>(attributes.flag("approximate", false))) {}

  void compute(Node& node) const override {
    const Tensor x = node.input("x");
    Activating a{kind_, x.as<float>(), nullptr, nullptr, nullptr, nullptr};
    if (kGated) a.gated = node.input("value").shaped(x.shape).as<float>();
    if (kGradient) a.g = node.input("g").shaped(x.shape).as<float>();
    a.result = node.output<float>(x.shape);
    if (kGradient && kGated) a.dgated = node.output<float>(x.shape);
    in_pieces(node.queue(), x.shape.size(), kGrain,
              [&](int64_t, int64_t begin, int64_t end) { maths->layers.activate(a, begin, end); });
  }

 private:
  Activation kind_;
};

// From the result `y` and its gradient.
struct ReluGradient : Operator {
  explicit ReluGradient(const Attributes&) {}

  void compute(Node& node) const override {
    const Tensor y = node.input("y");
    const float *values = y.as<float>(), *g = node.input("g").shaped(y.shape).as<float>();
    float* result = node.output<float>(y.shape);
    const Activating a{Activation::kRelu, values, nullptr, g, result, nullptr};
    in_pieces(node.queue(), y.shape.size(), kGrain,
              [&](int64_t, int64_t begin, int64_t end) { maths->layers.activate(a, begin, end); });
  }
};

// Over the last axis, from the result `y` and its gradient.
struct SoftmaxGradient : Operator {
  explicit SoftmaxGradient(const Attributes&) {}

  void compute(Node& node) const override {
    const Tensor y = node.input("y");
    const float *values = y.as<float>(), *g = node.input("g").shaped(y.shape).as<float>();
    float* result = node.output<float>(y.shape);
    const int64_t width = std::max<int64_t>(y.shape.rank ? y.shape.sizes[y.shape.rank - 1] : 1, 1);
    in_pieces(node.queue(), y.shape.size(), rows_in_a_piece(width) * width,
              [&](int64_t, int64_t begin, int64_t end) {
                for (int64_t at = begin; at < end; at += width) {
                  maths->layers.softmax_gradient(width, values + at, g + at, result + at);
                }
              });
  }
};

// Over the last axis, with one class a row. A gradient also takes `g`.
template <bool kGradient>
struct CrossEntropy : Operator {
  explicit CrossEntropy(const Attributes&) {}

  void compute(Node& node) const override {
    const Tensor x = node.input("logits");
    if (!x.shape.rank || !x.shape.sizes[x.shape.rank - 1]) x.refuse("has no classes");
    Shape each = x.shape;
    const int64_t width = std::exchange(each.sizes[each.rank - 1], 1);
    const std::vector<int64_t> classes = rows_of(node.input("classes").shaped(each), width);
    const float* logits = x.as<float>();
    const float* g = kGradient ? node.input("g").shaped(each).as<float>() : nullptr;
    float* result = node.output<float>(kGradient ? x.shape : each);
    in_pieces(node.queue(), each.size(), rows_in_a_piece(width),
              [&](int64_t, int64_t begin, int64_t end) {
                for (int64_t i = begin, at = begin * width; i < end; ++i, at += width) {
                  const float loss = maths->layers.cross_entropy(
                      width, logits + at, classes[i], g ? g[i] : 0, g ? result + at : nullptr);
                  if (!g) result[i] = loss;
                }
              });
  }
};

}  // namespace ort_optim::cpu
