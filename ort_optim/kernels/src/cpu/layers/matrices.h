// The products of a linear layer, forward and backward.
#pragma once

#include <vector>

#include "../../operators.h"
#include "../checks.h"

namespace ort_optim::cpu {

// a * b + bias, where each of the two is a matrix with its last axis for columns, or its transpose.
// The result keeps the other axes of an `a` that is not transposed.
class MatrixProduct : public Operator {
 public:
  explicit MatrixProduct(const Attributes& attributes)
      : turn_a_(attributes.flag("transA", false)),
        turn_b_(attributes.flag("transB", false)),
        workers_(attributes.integer("workers", usual_workers, 1)) {}

  void compute(Node& node) const override {
    const Tensor a = node.input("a"), b = node.input("b");
    const Matrix left = matrix_of(a, turn_a_), right = matrix_of(b, turn_b_);
    const int64_t rows = left.rows, columns = right.columns, depth = left.columns;
    if (right.rows != depth) a.refuse("does not fit the matrix " + b.shape.text());
    const float* bias =
        node.inputs_left() ? node.input("bias").shaped(Shape::of({columns})).as<float>() : nullptr;
    Shape shape = turn_a_ ? Shape::of({rows, columns}) : a.shape;
    shape.sizes[shape.rank - 1] = columns;
    float* c = node.output<float>(shape);
    if (!rows || !columns) return;

    const auto [height, width] = block_size(rows, columns, depth);
    const int64_t across = ceil_div(columns, width);
    in_pieces(node.queue(), across * ceil_div(rows, height), 1,
              [&, height = height, width = width](int64_t job, int64_t, int64_t) {
                thread_local std::vector<float> scratch(maths->layers.matrix_scratch + 64);
                const int64_t row = job / across * height, column = job % across * width;
                Matrices part{left.values,
                              right.values,
                              bias ? bias + column : nullptr,
                              c + row * columns + column,
                              columns,
                              std::min(height, rows - row),
                              std::min(width, columns - column),
                              depth};
                part.a.data += row * part.a.row_step;
                part.b.data += column * part.b.column_step;
                maths->layers.multiply_matrices(part, Workspace(scratch.data()).take<float>(0));
              });
  }

 private:
  struct Matrix {
    Strided values;
    int64_t rows, columns;
  };

  static Matrix matrix_of(const Tensor& tensor, bool turn) {
    if (!tensor.shape.rank) tensor.refuse("is no matrix");
    Shape leading = tensor.shape;
    const int64_t columns = leading.sizes[--leading.rank], rows = leading.size();
    const float* data = tensor.as<float>();
    return turn ? Matrix{{data, 1, columns}, columns, rows}
                : Matrix{{data, columns, 1}, rows, columns};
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
  int64_t workers_;  // How many threads the session has.
};

}  // namespace ort_optim::cpu
