// The products of a linear layer, forward and backward.
#pragma once

#include <numeric>
#include <vector>

#include "../../operators.h"
#include "../checks.h"
#include "activations.h"

namespace ort_optim::cpu {

// The calling thread's own.
inline float* product_scratch() {
  thread_local std::vector<float> scratch(maths->layers.matrix_scratch + 64);
  return Workspace(scratch.data()).take<float>(0);
}

// a * b + bias, where each of the two is a matrix with its last axis for columns, or its transpose.
// The result keeps the other axes of an `a` that is not transposed, and the bias may have its
// shape. See model/layers/products.py for the forms that b may be stored in.
//
// Its outputs are the result, and then those that `apart_`, `summed_` and `measured_` ask for.
class MatrixProduct : public Operator {
 public:
  explicit MatrixProduct(const Attributes& attributes)
      : turn_a_(attributes.flag("transA", false)),
        turn_b_(attributes.flag("transB", false)),
        measured_(attributes.flag("measured", false)),
        in_bfloat_(attributes.flag("bfloat16", false)),
        back_(attributes.flag("back", false)),
        apart_(attributes.flag("apart", false)),
        summed_(attributes.choice("summed", {"", "a", "b"}, "")),
        workers_(attributes.integer("workers", usual_workers, 1)),
        absent_(attributes.integer("absent", 0)),
        bits_(attributes.integer("bits", 0)),
        block_(attributes.integer("block", 16, 16)),
        rows_(attributes.integer("rows", 1, 1)),
        columns_(attributes.integer("columns", 1, 1)) {
    if (block_ & (block_ - 1) || bits_ & (bits_ - 1) || bits_ > 8 ||
        std::max({rows_, columns_, block_}) > 1 << 28) {
      throw std::invalid_argument("bits and block must be powers of two, and sizes below 2^28");
    }
    if (back_ || apart_ || !attributes.text("activation", "").empty()) {
      activation_ = activation_of(attributes);
    }
    if (summed_ == kOfA && !turn_a_) throw std::invalid_argument("only a transposed a is summed");
  }

  void compute(Node& node) const override {
    const Tensor a = node.input("a"), b = node.input("b");
    const std::optional<Tensor> bias = node.optional("bias", absent_, 2);
    Stored stored{b.data, b.type, 0, 0, nullptr, nullptr, nullptr};
    const Layout left = layout_of(a).turned(turn_a_);
    const Layout right = (bits_ ? read_codes(node, b, stored)
                                : layout_of(b.of_type({Type::kFloat, Type::kHalf, Type::kBFloat})))
                             .turned(turn_b_);
    const int64_t rows = left.rows, columns = right.columns, depth = left.columns;
    if (right.rows != depth) a.refuse("does not fit the matrix " + b.shape.text());
    Shape shape = turn_a_ ? Shape::of({rows, columns}) : a.shape;
    shape.sizes[shape.rank - 1] = columns;
    const bool whole = bias && bias->shape.rank > 1;
    const float* start =
        bias ? bias->shaped(whole ? shape : Shape::of({columns})).as<float>() : nullptr;
    const float* values = a.as<float>();
    float* c = node.output<float>(shape);
    // The gradient of an activation takes the product as `g`, and what the activation kept.
    Activating then{activation_.value_or(Activation{}), c, nullptr, nullptr, c, nullptr};
    if (back_) then.x = node.input("x").shaped(shape).as<float>();
    if (apart_) then.result = node.output<float>(shape);
    const int64_t sum_count = summed_ == kOfA ? rows : columns;
    float* sums = summed_ ? node.output<float>(Shape::of({sum_count})) : nullptr;
    float* total = measured_ ? node.output<float>(Shape::of({})) : nullptr;
    if (total) *total = 0;
    if (sums && (!rows || !columns) && sum_count) a.refuse("has nothing to sum along");
    if (!rows || !columns) return;

    const auto [height, width] = block_size(rows, columns, depth);
    const int64_t across = ceil_div(columns, width);
    std::vector<float> squares(across * ceil_div(rows, height));
    const auto run = [&, height = height, width = width](int64_t job, int64_t, int64_t) {
      const int64_t row = job / across * height, column = job % across * width;
      const int64_t step = whole ? columns : 0, corner = row * columns + column;
      Matrices m{};
      m.a = {values + row * left.row_step, left.row_step, left.column_step};
      m.b = stored, m.b_first = column * right.column_step;
      m.b_row_step = right.row_step, m.b_column_step = right.column_step;
      m.start = {start ? start + row * step + column : nullptr, step, 1};
      m.c = c + corner, m.c_step = columns, m.depth = depth;
      m.rows = std::min(height, rows - row), m.columns = std::min(width, columns - column);
      m.in_bfloat = in_bfloat_, m.measured = measured_;
      if (activation_) {
        m.then = {then.kind, then.x + corner, nullptr, back_ ? m.c : nullptr, then.result + corner,
                  nullptr};
      }
      if (summed_ == kOfA && !column) m.a_sums = sums + row;
      if (summed_ == kOfB && !row) m.b_sums = sums + column;
      squares[job] = maths->layers.multiply_matrices(m, product_scratch());
    };
    in_pieces(node.queue(), squares.size(), 1, run);
    if (total) *total = std::accumulate(squares.begin(), squares.end(), 0.0f);
  }

 private:
  enum { kOfA = 1, kOfB };

  struct Layout {
    int64_t rows, columns, row_step, column_step;

    Layout turned(bool turn) const {
      return turn ? Layout{columns, rows, column_step, row_step} : *this;
    }
  };

  static Layout layout_of(const Tensor& tensor) {
    if (!tensor.shape.rank) tensor.refuse("is no matrix");
    Shape leading = tensor.shape;
    const int64_t columns = leading.sizes[--leading.rank];
    return {leading.size(), columns, columns, 1};
  }

  // Each row starts a block, unless the codes stand for levels.
  Layout read_codes(Node& node, const Tensor& b, Stored& stored) const {
    const Tensor scales = node.input("scales");
    const auto zeros = node.optional("zeros", absent_, 4),
               levels = node.optional("levels", absent_, 5);
    const int64_t step = levels ? columns_ : ceil_div(columns_, block_) * block_;
    const auto holding = [](const Tensor& tensor, int64_t count) -> const Tensor& {
      if (tensor.shape.size() != count) tensor.refuse("must hold " + std::to_string(count));
      return tensor;
    };
    if (levels && bits_ != 4) levels->refuse("needs codes of 4 bits");
    holding(b.of_type({Type::kByte}), ceil_div(rows_ * step * bits_, 8));
    stored.bits = bits_, stored.block_shift = __builtin_ctzll(block_);
    stored.scales = holding(scales, ceil_div(rows_ * step, block_)).as<float>();
    stored.zeros = zeros ? holding(*zeros, scales.shape.size()).as<float>() : nullptr;
    stored.levels = levels ? holding(*levels, 16).as<float>() : nullptr;
    return {rows_, columns_, step, 1};
  }

  // The rows and columns of each job, for the threads to finish soonest. Every element is summed
  // in the same order whatever they are.
  std::pair<int64_t, int64_t> block_size(int64_t rows, int64_t columns, int64_t depth) const {
    constexpr int64_t kCopy = 32, kWorthAThread = 1 << 19;  // In multiplications.
    const int64_t strip = maths->layers.strip, widest = maths->layers.most_columns;
    const double work = static_cast<double>(rows) * columns * depth;
    const auto workers =
        static_cast<int64_t>(std::clamp<double>(work / kWorthAThread, 1, workers_));
    std::pair<int64_t, int64_t> best;
    int64_t least = INT64_MAX;
    for (int64_t width = std::min(widest, ceil_div(columns, strip) * strip); width;
         width -= strip) {
      for (int64_t parts = 1; parts <= workers; ++parts) {
        const int64_t height = ceil_div(ceil_div(rows, parts), 24) * 24;
        const int64_t jobs = ceil_div(columns, width) * ceil_div(rows, height);
        const int64_t time =
            ceil_div(jobs, workers) * (std::min(height, rows) + kCopy) * (width + kCopy);
        if (time < least) least = time, best = {height, width};
      }
    }
    return best;
  }

  bool turn_a_, turn_b_;
  bool measured_;  // An output has the sum of the squares of the first, in no fixed order.
  bool in_bfloat_;
  std::optional<Activation> activation_;
  bool back_;        // The result is multiplied by the activation's slope at the last input.
  bool apart_;       // The activation is a second output, and leaves the result as it is.
  int summed_;       // An output has that operand's sums over the depth: the gradient of a bias.
  int64_t workers_;  // How many threads the session has.
  int64_t absent_, bits_, block_, rows_, columns_;
};

}  // namespace ort_optim::cpu
