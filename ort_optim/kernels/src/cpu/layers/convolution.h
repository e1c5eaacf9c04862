// A convolution and its two gradients, in any number of dimensions.
//
// Each is a `Product` of the same three tensors, and differs only in which index is summed. Tables
// of offsets stand for strides, dilations and layouts, so nothing is unfolded in memory.
#pragma once

#include <cmath>
#include <vector>

#include "../../operators.h"
#include "matrices.h"

namespace ort_optim::cpu {

using Numbers = std::vector<int64_t>;

inline Numbers steps(int64_t count, int64_t step, int64_t first = 0) {
  Numbers numbers(count);
  for (int64_t i = 0; i < count; ++i) numbers[i] = first + i * step;
  return numbers;
}

// The offsets of a grid, which gains an inner axis at each `*=`.
struct Grid {
  Numbers offsets;

  void operator*=(const Numbers& inner) {
    Numbers all(offsets.size() * inner.size());
    int64_t* next = all.data();
    for (int64_t outer : offsets) {
      for (int64_t offset : inner) *next++ = outer + offset;
    }
    offsets.swap(all);
  }
};

inline Index index_of(const Grid& first, const Grid& second) {
  return {first.offsets.data(), second.offsets.data(), static_cast<int64_t>(first.offsets.size())};
}

// One run of a node, over x [images, channels, ...], w and y.
class Convolution {
 public:
  struct Options {
    int64_t groups, workers;
    bool in_bfloat;
  };

  // `window` has the strides, the dilations, and the padding at the start of each axis.
  Convolution(const Shape& x, const Shape& w, const Shape& y, const Tensor& window,
              const Options& options, Node& node)
      : node_(node), queue_(node.queue()), options_(options), groups_(options.groups) {
    const int64_t groups = groups_;
    if (x.rank < 3 || w.rank != x.rank || y.rank != x.rank || x.sizes[0] != y.sizes[0] ||
        !w.size() || x.sizes[1] != w.sizes[1] * groups || y.sizes[1] != w.sizes[0] ||
        w.sizes[0] % groups) {
      throw std::invalid_argument("an input " + x.text() + " does not fit the kernel " + w.text());
    }
    images_ = x.sizes[0], inputs_ = w.sizes[1], outputs_ = w.sizes[0] / groups;
    const int64_t rank = x.rank - 2;
    const int64_t* given = window.shaped(Shape::of({3 * rank})).as<int64_t>();
    for (int64_t i = 0; i < rank; ++i) {
      const Axis axis{x.sizes[i + 2],
                      w.sizes[i + 2],
                      y.sizes[i + 2],
                      read_once(given + i),
                      read_once(given + rank + i),
                      read_once(given + 2 * rank + i)};
      if (std::min({axis.x, axis.y, axis.stride, axis.dilation, axis.pad + 1}) < 1 ||
          std::max({axis.stride, axis.dilation, axis.pad}) > 1 << 16) {
        window.refuse("does not fit an input " + x.text());
      }
      axes_.push_back(axis);
      x_plane_ *= axis.x, taps_ *= axis.w, y_plane_ *= axis.y;
    }
  }

  void forward(const float* x, const float* w, float* y) const {
    if (is_depthwise()) {
      return by_plane([&](const Depthwise& d, int64_t plane, int64_t channel, float* scratch) {
        maths->layers.depthwise(d, x + plane * x_plane_, w + channel * taps_, y + plane * y_plane_,
                                scratch);
      });
    }
    const Tables t = tables(x, 0);
    run({t.x, w, y, index_of(t.pixel_in_x, t.pixel_in_y), index_of(t.output_in_w, t.output_in_y),
         index_of(t.tap_in_x, t.tap_in_w)},
        {inputs_ * t.plane, group_of_w(), outputs_ * y_plane_});
  }

  void weights_gradient(const float* x, const float* g, float* dw) const {
    const int64_t size = groups_ * group_of_w();
    if (is_depthwise()) {
      std::fill_n(dw, size, 0.0f);
      return by_plane([&](const Depthwise& d, int64_t plane, int64_t channel, float* scratch) {
        maths->layers.depthwise_weights(d, x + plane * x_plane_, g + plane * y_plane_,
                                        dw + channel * taps_, scratch);
      });
    }
    // A small kernel would keep few threads busy, so parts of the batch are summed apart.
    const int64_t parts =
        std::clamp<int64_t>(std::min((1 << 16) / size, images_ * y_plane_ / 1024), 1, 16);
    const Tables t = tables(x, parts * size);
    run({t.x, g, parts > 1 ? t.spare : dw, index_of(t.tap_in_x, t.tap_in_w),
         index_of(t.output_in_y, t.output_in_w), index_of(t.pixel_in_x, t.pixel_in_y)},
        {inputs_ * t.plane, outputs_ * y_plane_, group_of_w()}, parts);
    for (int64_t part = 0; parts > 1 && part < parts; ++part) {
      for (int64_t i = 0; i < size; ++i) dw[i] = (part ? dw[i] : 0) + t.spare[part * size + i];
    }
  }

  // Inputs with like remainders by the strides meet the same taps, and make one product.
  void input_gradient(const float* g, const float* w, float* dx) const {
    if (is_depthwise()) {
      return by_plane([&](const Depthwise& d, int64_t plane, int64_t channel, float* scratch) {
        maths->layers.depthwise_input(d, g + plane * y_plane_, w + channel * taps_,
                                      dx + plane * x_plane_, scratch);
      });
    }
    std::vector<Margins> margins;
    int64_t phases = 1;
    for (const Axis& a : axes_) {
      const int64_t before = std::max<int64_t>(0, (a.reach() - a.pad) / a.stride);
      margins.push_back({before, a.y, before + std::max(a.y, (a.x - 1 + a.pad) / a.stride + 1)});
      phases *= std::min(a.stride, a.x);
    }
    const Padded padded = pad(g, images_ * groups_ * outputs_, margins, 0);
    const Grid input_in_w{steps(inputs_, taps_)}, input_in_x{steps(inputs_, x_plane_)};
    for (int64_t phase = 0; phase < phases; ++phase) {
      Grid pixel_in_g{steps(images_, groups_ * outputs_ * padded.plane)},
          tap_in_g{steps(outputs_, padded.plane)};
      Grid pixel_in_x{steps(images_, groups_ * inputs_ * x_plane_)},
          tap_in_w{steps(outputs_, inputs_ * taps_)};
      int64_t g_step = padded.plane, x_step = x_plane_, w_step = taps_, rest = phase;
      for (size_t i = 0; i < axes_.size(); ++i) {
        const Axis& a = axes_[i];
        const int64_t first = rest % std::min(a.stride, a.x),
                      count = ceil_div(a.x - first, a.stride);
        rest /= std::min(a.stride, a.x), g_step /= margins[i].whole, x_step /= a.x, w_step /= a.w;
        Numbers in_g, in_w;
        for (int64_t tap = 0; tap < a.w; ++tap) {
          if (const int64_t at = first + a.pad - tap * a.dilation; at % a.stride == 0) {
            in_g.push_back((margins[i].before + at / a.stride) * g_step);
            in_w.push_back(tap * w_step);
          }
        }
        tap_in_g *= in_g, tap_in_w *= in_w;
        pixel_in_g *= steps(count, g_step),
            pixel_in_x *= steps(count, a.stride * x_step, first * x_step);
      }
      run({padded.data, w, dx, index_of(pixel_in_g, pixel_in_x), index_of(input_in_w, input_in_x),
           index_of(tap_in_g, tap_in_w)},
          {outputs_ * padded.plane, group_of_w(), inputs_ * x_plane_});
    }
  }

 private:
  static constexpr int64_t kMostRows = 768;  // Of one job.

  struct Axis {
    int64_t x, w, y, stride, dilation, pad;
    int64_t reach() const { return (w - 1) * dilation; }
    int64_t padded() const { return std::max(pad + x, (y - 1) * stride + reach() + 1); }
  };
  struct Margins {
    int64_t before, size, whole;
  };
  struct Padded {
    const float* data;
    int64_t plane;
    float* spare;
  };
  struct Tables {
    const float* x;
    int64_t plane;
    float* spare;
    Grid pixel_in_x, pixel_in_y, tap_in_x, tap_in_w, output_in_w, output_in_y;
  };
  struct GroupSteps {
    int64_t a, b, c;
  };

  bool is_depthwise() const { return inputs_ == 1 && outputs_ == 1; }
  int64_t group_of_w() const { return outputs_ * inputs_ * taps_; }

  // The planes among zeros, and `spare` more floats, in the node's last output.
  Padded pad(const float* data, int64_t planes, const std::vector<Margins>& margins,
             int64_t spare) const {
    int64_t plane = 1, size = 1;
    for (const Margins& m : margins) plane *= m.whole, size *= m.size;
    const int64_t room = plane == size ? 0 : planes * plane;
    float* padded = node_.output<float>(Shape::of({room + spare}));
    if (!room) return {data, plane, padded};
    Grid rows{{margins.back().before}};
    int64_t step = plane;
    for (size_t i = 0; i + 1 < margins.size(); ++i) {
      step /= margins[i].whole;
      rows *= steps(margins[i].size, step, margins[i].before * step);
    }
    const int64_t width = margins.back().size;
    in_pieces(queue_, planes, ceil_div(kGrain, plane), [&](int64_t, int64_t begin, int64_t end) {
      std::fill(padded + begin * plane, padded + end * plane, 0.0f);
      const float* source = data + begin * size;
      for (int64_t i = begin; i < end; ++i) {
        for (int64_t row : rows.offsets) {
          std::copy_n(source, width, padded + i * plane + row);
          source += width;
        }
      }
    });
    return {padded, plane, padded + room};
  }

  Tables tables(const float* x, int64_t spare) const {
    std::vector<Margins> margins;
    for (const Axis& a : axes_) margins.push_back({a.pad, a.x, a.padded()});
    const Padded padded = pad(x, images_ * groups_ * inputs_, margins, spare);
    Tables t{padded.data,
             padded.plane,
             padded.spare,
             {steps(images_, groups_ * inputs_ * padded.plane)},
             {steps(images_, groups_ * outputs_ * y_plane_)},
             {steps(inputs_, padded.plane)},
             {steps(inputs_ * taps_, 1)},
             {steps(outputs_, inputs_ * taps_)},
             {steps(outputs_, y_plane_)}};
    t.pixel_in_y *= steps(y_plane_, 1);
    int64_t step = padded.plane;
    for (const Axis& a : axes_) {
      step /= a.padded();
      t.pixel_in_x *= steps(a.y, a.stride * step), t.tap_in_x *= steps(a.w, a.dilation * step);
    }
    return t;
  }

  // In cycles, roughly: the sums of whole vectors, and the copies into and out of strips.
  static double cost(const Product& p) {
    const int64_t strip = maths->layers.strip, lanes = maths->layers.lanes;
    const auto copy = [&](const int64_t* offsets) {
      return p.j.size >= strip && offsets[strip - 1] - offsets[0] == strip - 1 ? 0.2 : 1.2;
    };
    const double rows = ceil_div(p.i.size, 6) * 6, columns = ceil_div(p.j.size, lanes) * lanes;
    return rows * columns / (2 * lanes) * p.k.size +
           columns * (copy(p.j.first) * p.k.size * ceil_div(p.i.size, kMostRows) +
                      copy(p.j.second) * rows);
  }

  // For each group. With several `parts` of `k`, each has its own copy of the result.
  void run(Product whole, GroupSteps group, int64_t parts = 1) const {
    const Product swapped{whole.b, whole.a, whole.c,
                          whole.j, whole.i, {whole.k.second, whole.k.first, whole.k.size}};
    // Callers put first the tensor that is better read in place, which the cost does not see.
    if (cost(swapped) < 0.93 * cost(whole)) whole = swapped, std::swap(group.a, group.b);
    // Rounding a row to bfloat16 is repaid by more columns. No sum depends on these sizes.
    int64_t wide = options_.in_bfloat ? 128 : 64;
    const int64_t most = std::min(kMostRows, Product::kMostSums / wide);
    const int64_t bands = groups_ * parts * ceil_div(whole.i.size, most);
    while (wide > maths->layers.strip &&
           bands * ceil_div(whole.j.size, wide) < 4 * (options_.workers - 1)) {
      wide /= 2;
    }
    const int64_t across = ceil_div(whole.j.size, wide), chunks = ceil_div(whole.i.size, most);
    const int64_t rows = ceil_div(ceil_div(whole.i.size, std::max<int64_t>(chunks, 1)), 6) * 6;
    const auto slice = [](const Index& index, int64_t first, int64_t most) {
      return Index{index.first + first, index.second + first,
                   std::clamp<int64_t>(index.size - first, 0, most)};
    };
    const int64_t depth = ceil_div(whole.k.size, parts),
                  grain = ceil_div(1 << 19, wide * (rows * depth + rows + 1));
    const auto job = [&](int64_t number) {
      const int64_t chunk = number / across % chunks, copy = number / across / chunks;
      const int64_t g = copy % groups_;
      maths->layers.multiply_listed(
          {whole.a + g * group.a, whole.b + g * group.b, whole.c + copy * group.c,
           slice(whole.i, chunk * rows, rows), slice(whole.j, number % across * wide, wide),
           slice(whole.k, copy / groups_ * depth, depth), options_.in_bfloat},
          product_scratch());
    };
    in_pieces(queue_, groups_ * parts * chunks * across, grain,
              [&](int64_t, int64_t begin, int64_t end) {
                while (begin < end) job(begin++);
              });
  }

  // Calls `body(layout, plane, channel, scratch)`. One thread takes all of a channel, in order.
  template <class Body>
  void by_plane(Body body) const {
    const auto blocks = [](int64_t size) {
      return ceil_div(size, Depthwise::kBlock) * Depthwise::kBlock;
    };
    int64_t phases = 1, step = 1;
    for (const Axis& a : axes_) phases *= a.stride, step *= ceil_div(a.padded(), a.stride);
    const int64_t room = blocks(step);
    Grid x_places{{0}}, y_places{{0}}, taps{{0}};
    int64_t phase_step = phases * room;
    for (const Axis& a : axes_) {
      step /= ceil_div(a.padded(), a.stride), phase_step /= a.stride;
      const auto placed = [&](Numbers positions) {
        for (int64_t& p : positions) p = p % a.stride * phase_step + p / a.stride * step;
        return positions;
      };
      x_places *= placed(steps(a.x, 1, a.pad)), taps *= placed(steps(a.w, a.dilation)),
          y_places *= steps(a.y, step);
    }
    const Depthwise layout{x_places.offsets.data(),
                           y_places.offsets.data(),
                           taps.offsets.data(),
                           x_plane_,
                           y_plane_,
                           taps_,
                           phases,
                           room,
                           blocks(y_places.offsets.back() + 1)};
    const int64_t grain = std::max(ceil_div(groups_, 32), ceil_div(kGrain, images_ * x_plane_ + 1));
    float* all = node_.output<float>(Shape::of({ceil_div(groups_, grain) * layout.scratch()}));
    in_pieces(queue_, groups_, grain, [&](int64_t piece, int64_t begin, int64_t end) {
      float* scratch = all + piece * layout.scratch();
      std::fill_n(scratch, layout.scratch(), 0.0f);
      for (int64_t image = 0; image < images_; ++image) {
        for (int64_t channel = begin; channel < end; ++channel)
          body(layout, image * groups_ + channel, channel, scratch);
      }
    });
  }

  Node& node_;
  Queue queue_;
  Options options_;
  int64_t groups_, images_, inputs_, outputs_;  // Channels are counted within a group.
  int64_t x_plane_ = 1, taps_ = 1, y_plane_ = 1;
  std::vector<Axis> axes_;
};

// Takes the window, and x, w and y in order, of which the one that it makes is given as a shape.
template <char kMade>
class Convolve : public Operator {
 public:
  explicit Convolve(const Attributes& attributes)
      : options_{attributes.integer("group", 1, 1), attributes.integer("workers", usual_workers, 1),
                 attributes.flag("bfloat16", false)} {}

  void compute(Node& node) const override {
    const Tensor window = node.input("window");
    Shape shapes[3];
    const float* data[3] = {};
    for (int i = 0; i < 3; ++i) {
      const Tensor tensor = node.input(i == 0 ? "x" : i == 1 ? "w" : "y");
      shapes[i] = "xwy"[i] == kMade ? shape_in(tensor) : tensor.shape;
      if ("xwy"[i] != kMade) data[i] = tensor.as<float>();
    }
    const Convolution convolution(shapes[0], shapes[1], shapes[2], window, options_, node);
    if (kMade == 'x') convolution.input_gradient(data[2], data[1], node.output<float>(shapes[0]));
    if (kMade == 'w') convolution.weights_gradient(data[0], data[2], node.output<float>(shapes[1]));
    if (kMade == 'y') convolution.forward(data[0], data[1], node.output<float>(shapes[2]));
  }

 private:
  static Shape shape_in(const Tensor& sizes) {
    Shape shape;
    shape.rank = sizes.shape.size();
    if (shape.rank > Shape::kMaxRank) sizes.refuse("has too many dimensions");
    std::copy_n(sizes.as<int64_t>(), shape.rank, shape.sizes);
    return shape;
  }

  Convolution::Options options_;
};

}  // namespace ort_optim::cpu
