// Reads of a table's rows, which are asked for well before they are needed.
#pragma once

#include <numeric>
#include <vector>

#include "../../operators.h"
#include "../checks.h"

namespace ort_optim::cpu {

inline Tensor table_of(Node& node) {
  const Tensor table = node.input("table").of_type({Type::kFloat, Type::kHalf, Type::kBFloat});
  if (!table.shape.rank || !table.shape.size()) table.refuse("has no rows");
  return table;
}

// Writes a checked copy, counted from the front, and returns whether any counted from the end.
// The error is worded as ORT's own is.
inline bool copy_rows(const Tensor& indices, int64_t table_rows, int64_t* rows) {
  const int64_t count = indices.shape.size();
  std::copy_n(indices.as<int64_t>(), count, rows);
  int64_t signs = 0;
  for (int64_t i = 0; i < count; ++i)
    signs |= rows[i] | int64_t(uint64_t(table_rows) - 1 - rows[i]);
  for (int64_t i = 0; signs < 0 && i < count; ++i) {
    if (rows[i] < -table_rows || rows[i] >= table_rows)
      indices.refuse("is out of data bounds, idx=" + std::to_string(rows[i]));
    rows[i] += rows[i] < 0 ? table_rows : 0;
  }
  return signs < 0;
}

inline std::vector<int64_t> rows_of(const Tensor& indices, int64_t table_rows) {
  std::vector<int64_t> rows(indices.shape.size());
  copy_rows(indices, table_rows, rows.data());
  return rows;
}

// A table's ids as its rows, for the lookup and for the update; and 1 if any is negative, else 0.
struct Rows : Operator {
  explicit Rows(const Attributes&) {}

  void compute(Node& node) const override {
    const Tensor table = table_of(node), indices = node.input("indices");
    const bool negative =
        copy_rows(indices, table.shape.rows(), node.output<int64_t>(indices.shape));
    *node.output<float>(Shape::of({})) = negative;
  }
};

// `Gather` on axis 0.
struct Lookup : Operator {
  explicit Lookup(const Attributes&) {}

  void compute(Node& node) const override {
    constexpr int64_t kAhead = 16;
    const Tensor table = table_of(node), indices = node.input("indices");
    const std::vector<int64_t> rows = rows_of(indices, table.shape.rows());
    Shape shape = indices.shape;
    if (shape.rank + table.shape.rank > Shape::kMaxRank) indices.refuse("has too many dimensions");
    for (size_t axis = 1; axis < table.shape.rank; ++axis)
      shape.sizes[shape.rank++] = table.shape.sizes[axis];
    const char* source = static_cast<const char*>(table.data);
    char* target = static_cast<char*>(node.output(table.type, shape));
    const int64_t bytes = table.bytes() / table.shape.rows(), asked = std::min<int64_t>(bytes, 512);
    in_pieces(node.queue(), rows.size(), rows_in_a_piece(table.shape.width()),
              [&](int64_t, int64_t begin, int64_t end) {
                for (int64_t i = begin - kAhead; i < end; ++i) {
                  if (i + kAhead < end) {
                    const char* later = source + rows[i + kAhead] * bytes;
                    for (int64_t at = 0; at < asked; at += 64) __builtin_prefetch(later + at);
                    __builtin_prefetch(later + asked - 1);
                  }
                  if (i >= begin) memcpy(target + i * bytes, source + rows[i] * bytes, bytes);
                }
              });
  }
};

// Each bag's sum, as float32. Bad offsets give wrong sums, and the graph's own check refuses those.
//
// With `parts`, several lookups side by side, as `Concat` would put them. A part has so many
// `inputs`: a matrix as it is; a table and indices; those and offsets; or those and weights.
class LookupBags : public Operator {
 public:
  explicit LookupBags(const Attributes& attributes) {
    for (int64_t i = 0, count = attributes.integer("parts", 0, 0); i < count; ++i) {
      inputs_.push_back(attributes.part("part", i).required("inputs"));
    }
  }

  void compute(Node& node) const override {
    std::vector<Part> parts;
    for (const int64_t inputs : inputs_) parts.push_back(read(node, inputs));
    if (parts.empty()) parts.push_back(read(node, std::max<int64_t>(node.inputs_left(), 3)));
    const int64_t count = parts[0].shape.rows();
    int64_t width = 0, work = 1;
    for (Part& part : parts) {
      if (part.shape.rows() != count) throw std::invalid_argument("its parts differ in length");
      part.column = std::exchange(width, width + part.bags.width);
      work = std::max(work, (part.bags.entries + count) * std::max<int64_t>(part.bags.width, 16));
    }
    float* sums = node.output<float>(inputs_.empty() ? parts[0].shape : Shape::of({count, width}));
    // One table after another, so that its popular rows stay in the cache.
    const int64_t grain = ceil_div(2 * kGrain * count + 1, work), pieces = ceil_div(count, grain);
    in_pieces(node.queue(), parts.size() * pieces, 1, [&](int64_t job, int64_t, int64_t) {
      const Part& part = parts[job / pieces];
      const int64_t begin = job % pieces * grain, end = std::min(begin + grain, count);
      maths->layers.sum_bags(part.bags, begin, end, sums + part.column, width);
    });
  }

 private:
  struct Part {
    Shape shape;
    std::vector<int64_t> rows;
    Bags bags;
    int64_t column = 0;
  };

  static Part read(Node& node, int64_t inputs) {
    const Tensor table = inputs > 1 ? table_of(node) : node.input("matrix").of_type({Type::kFloat});
    Part part{table.shape, {}, {table.data, table.type, table.shape.width(), 0, {}, {}, {}}};
    if (inputs > 1) {
      const Tensor indices = node.input("indices");
      part.rows = rows_of(indices, table.shape.rows());
      part.shape = table.shape.with_rows(part.rows.size());
    } else {
      part.rows.resize(table.shape.rows());
      std::iota(part.rows.begin(), part.rows.end(), 0);
    }
    part.bags.entries = part.rows.size(), part.bags.indices = part.rows.data();
    if (inputs > 2) {
      const Tensor offsets = node.input("offsets");
      if (!offsets.shape.size()) offsets.refuse("needs bags + 1 entries");
      part.bags.starts = offsets.as<int64_t>();
      part.shape = table.shape.with_rows(offsets.shape.size() - 1);
    }
    if (inputs > 3) {
      part.bags.weights = node.input("weights").shaped(Shape::of({part.bags.entries})).as<float>();
    }
    return part;
  }

  std::vector<int64_t> inputs_;
};

}  // namespace ort_optim::cpu
