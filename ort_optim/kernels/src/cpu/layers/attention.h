// Attention and rotary embeddings, whose operands are broadcast against one another.
#pragma once

#include <atomic>
#include <cmath>
#include <memory>
#include <vector>

#include "../../operators.h"
#include "../checks.h"

namespace ort_optim::cpu {

// The axes that come before the last few of some tensors, broadcast.
class Leading {
 public:
  explicit Leading(size_t trailing) : trailing_(trailing) {}

  // With `groups`, the last of its leading axes counts as so many times as long.
  void include(const Tensor& tensor, int64_t groups = 1) {
    for (size_t back = 0; back + trailing_ < tensor.shape.rank; ++back) {
      const int64_t size = size_of(tensor, back + trailing_) * (back ? 1 : groups);
      if (back == sizes_.size()) sizes_.push_back(size);
      if (sizes_[back] == 1) sizes_[back] = size;
      if (size != 1 && size != sizes_[back]) {
        tensor.refuse("cannot be broadcast, with shape " + tensor.shape.text());
      }
    }
  }

  int64_t count() const { return with({}).size(); }

  Shape with(std::initializer_list<int64_t> last, int64_t groups = 1) const {
    if (sizes_.size() + last.size() > Shape::kMaxRank) throw std::invalid_argument("too many axes");
    Shape shape{};
    for (size_t back = sizes_.size(); back--;) {
      shape.sizes[shape.rank++] = sizes_[back] / (back ? 1 : groups);
    }
    for (const int64_t size : last) shape.sizes[shape.rank++] = size;
    return shape;
  }

  // Where the tensor has the values for the `number`th of all leading indices.
  const float* at(const Tensor& tensor, int64_t number, int64_t groups = 1) const {
    int64_t offset = 0, step = 1;
    for (size_t back = 0; back < trailing_; ++back) step *= size_of(tensor, back);
    for (size_t back = 0; back < sizes_.size(); number /= sizes_[back++]) {
      const int64_t size = size_of(tensor, back + trailing_);
      if (size != 1) offset += number % sizes_[back] / (back ? 1 : groups) * step;
      step *= size;
    }
    return static_cast<const float*>(tensor.data) + offset;
  }

  static int64_t size_of(const Tensor& tensor, size_t back) {
    return back < tensor.shape.rank ? tensor.shape.sizes[tensor.shape.rank - 1 - back] : 1;
  }

 private:
  size_t trailing_;
  std::vector<int64_t> sizes_;  // From the last to the first.
};

// See model/layers/attention.py. A gradient takes `g` first, and with `biased` gives that of the
// mask too.
template <bool kGradient>
class Attend : public Operator {
 public:
  explicit Attend(const Attributes& attributes)
      : absent_(attributes.integer("absent", 0) >> kGradient),
        groups_(attributes.integer("groups", 1, 1)),
        biased_(kGradient && attributes.flag("biased", false)) {
    options_.backward = kGradient;
    options_.scale = attributes.number("scale", 1);
    options_.hidden = attributes.number("hidden", -INFINITY);
    options_.masked = attributes.number("masked", NAN);
  }

  void compute(Node& node) const override {
    const std::optional<Tensor> g = kGradient ? std::optional(node.input("g")) : std::nullopt;
    const Tensor q = node.input("queries"), k = node.input("keys"), v = node.input("values");
    Attention a = options_;
    a.rows = Leading::size_of(q, 1), a.depth = Leading::size_of(q, 0);
    a.columns = Leading::size_of(k, 1), a.width = Leading::size_of(v, 0);
    if (Leading::size_of(k, 0) != a.depth) k.refuse("does not fit the queries, " + q.shape.text());
    if (Leading::size_of(v, 1) != a.columns) v.refuse("does not fit the keys, " + k.shape.text());
    if (groups_ > 1 && std::min(k.shape.rank, v.shape.rank) < 3) k.refuse("has no heads");
    Leading leading(2);
    for (const Tensor* own : {&q, &k, &v}) {
      leading.include(own->of_type({Type::kFloat}), own == &q ? 1 : groups_);
    }
    std::optional<Tensor> masks[kMasks];
    for (int i = 0; i < kMasks; ++i) {
      if (!(masks[i] = node.optional(kRoles[i], absent_, 3 + i))) continue;
      leading.include(masks[i]->of_type({Type::kFloat}));
      const int64_t rows = Leading::size_of(*masks[i], 1), columns = Leading::size_of(*masks[i], 0);
      if ((rows != 1 && rows != a.rows) || (columns != 1 && (columns != a.columns || i > 3))) {
        masks[i]->refuse("does not fit the scores, with shape " + masks[i]->shape.text());
      }
    }
    const int64_t size = kGradient ? a.depth : a.width, units = leading.count() / groups_;
    const float* upstream = g ? g->shaped(leading.with({a.rows, a.width})).as<float>() : nullptr;
    float* result = node.output<float>(leading.with({a.rows, size}));
    float* totals[2] = {};
    const int64_t sizes[] = {a.columns * a.depth, a.columns * a.width};
    if (kGradient) {
      totals[0] = node.output<float>(leading.with({a.columns, a.depth}, groups_));
      totals[1] = node.output<float>(leading.with({a.columns, a.width}, groups_));
    }
    float* dmask = biased_ ? node.output<float>(leading.with({a.rows, a.columns})) : nullptr;

    std::vector<Head> heads(leading.count());
    for (int64_t number = 0; number < units * groups_; ++number) {
      Head& head = heads[number];
      Strided* views[] = {&head.mask,   &head.keep,  &head.dropout,
                          &head.places, &head.first, &head.last};
      for (int i = 0; i < kMasks; ++i) {
        if (!masks[i]) continue;
        const int64_t columns = Leading::size_of(*masks[i], 0);
        *views[i] = {leading.at(*masks[i], number),
                     Leading::size_of(*masks[i], 1) == 1 ? 0 : columns, columns != 1};
      }
      head.queries = leading.at(q, number), head.result = result + number * a.rows * size;
      head.g = upstream ? upstream + number * a.rows * a.width : nullptr;
      head.dmask = dmask ? dmask + number * a.rows * a.columns : nullptr;
    }
    // Each part sums the keys' gradients by itself, and their number follows from the sizes alone.
    a.head_count = groups_;
    a.parts = std::max<int64_t>(
        std::min(ceil_div(kJobs, units + !units), groups_ * a.rows / kLeastRows), 1);
    const int64_t spare = kGradient ? sizes[0] + sizes[1] : 0;
    // No workspace, since ORT keeps an output that nothing reads until the run ends.
    const std::unique_ptr<float[]> others(new float[units * (a.parts - 1) * spare]);
    const auto sum_of = [&](int64_t unit, int64_t part, int which) {
      return part ? others.get() + (unit * (a.parts - 1) + part - 1) * spare + which * sizes[0]
                  : totals[which] + unit * sizes[which];
    };
    std::atomic<bool> failed{false};
    in_pieces(node.queue(), units * a.parts, 1, [&](int64_t job, int64_t, int64_t) {
      thread_local std::vector<float> scratch;
      try {
        scratch.resize(std::max<size_t>(scratch.size(), a.scratch() + 64));
      } catch (const std::bad_alloc&) {
        return void(failed = true);
      }
      Attention own = a;
      const int64_t unit = job / a.parts, number = unit * groups_;
      own.part = job % a.parts, own.heads = &heads[number];
      own.keys = leading.at(k, number, groups_), own.values = leading.at(v, number, groups_);
      if (kGradient) own.dkeys = sum_of(unit, own.part, 0), own.dvalues = sum_of(unit, own.part, 1);
      maths->layers.attend(own, Workspace(scratch.data()).take<float>(0));
    });
    if (failed) throw std::bad_alloc();
    if (!kGradient || a.parts == 1) return;
    in_pieces(node.queue(), 2 * units, 1, [&](int64_t job, int64_t, int64_t) {
      float* total = sum_of(job / 2, 0, job % 2);
      for (int64_t part = 1; part < a.parts; ++part) {
        const float* more = sum_of(job / 2, part, job % 2);
        for (int64_t i = 0; i < sizes[job % 2]; ++i) total[i] += more[i];
      }
    });
  }

 private:
  static constexpr int kMasks = 6;
  static constexpr const char* kRoles[kMasks] = {"mask",   "keep",  "dropout",
                                                 "places", "first", "last"};
  static constexpr int64_t kJobs = 16, kLeastRows = 256;

  Attention options_{};
  int64_t absent_, groups_;
  bool biased_;
};

// x * cos + turned(x) * sin, or with `back` its gradient.
class RotaryEmbedding : public Operator {
 public:
  explicit RotaryEmbedding(const Attributes& attributes) : back_(attributes.flag("back", false)) {}

  void compute(Node& node) const override {
    const Tensor given[] = {node.input("x"), node.input("cos"), node.input("sin")};
    const int64_t width = Leading::size_of(given[0], 0);
    Leading leading(1);
    for (const Tensor& own : given) {
      if (width % 2 || Leading::size_of(own, 0) != width) own.refuse("must have rows of pairs");
      leading.include(own.of_type({Type::kFloat}));
    }
    const Shape shape = leading.with({width});
    const int64_t run = shape.rank > 1 ? shape.sizes[shape.rank - 2] : 1;
    float* y = node.output<float>(shape);
    if (!shape.size()) return;
    in_pieces(node.queue(), leading.count() / run, ceil_div(kGrain, run * width),
              [&](int64_t, int64_t begin, int64_t end) {
                for (int64_t row = begin * run; row < end * run;) {
                  const float* from[3];
                  for (int i = 0; i < 3; ++i) from[i] = leading.at(given[i], row);
                  for (const int64_t stop = row + run; row < stop; ++row) {
                    maths->layers.rotate(width / 2, back_, from[0], from[1], from[2],
                                         y + row * width);
                    for (int i = 0; i < 3; ++i)
                      from[i] += Leading::size_of(given[i], 1) == 1 ? 0 : width;
                  }
                }
              });
  }

 private:
  bool back_;
};

}  // namespace ort_optim::cpu
