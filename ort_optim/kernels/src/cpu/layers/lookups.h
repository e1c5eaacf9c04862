// Reads of a table's rows, which are asked for well before they are needed.
#pragma once

#include <vector>

#include "../../operators.h"
#include "../checks.h"

namespace ort_optim::cpu {

inline Tensor table_of(Node& node) {
  const Tensor table = node.input("table").of_type({Type::kFloat, Type::kHalf, Type::kBFloat});
  if (!table.shape.rank || !table.shape.size()) table.refuse("has no rows");
  return table;
}

// A checked copy, counted from the front. The error is worded as ORT's own is.
inline std::vector<int64_t> rows_of(const Tensor& indices, int64_t table_rows) {
  const int64_t* given = indices.as<int64_t>();
  std::vector<int64_t> rows(given, given + indices.shape.size());
  for (int64_t& row : rows) {
    if (row < -table_rows || row >= table_rows)
      indices.refuse("is out of data bounds, idx=" + std::to_string(row));
    row += row < 0 ? table_rows : 0;
  }
  return rows;
}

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
struct LookupBags : Operator {
  explicit LookupBags(const Attributes&) {}

  void compute(Node& node) const override {
    const Tensor table = table_of(node), indices = node.input("indices"),
                 offsets = node.input("offsets");
    const std::vector<int64_t> rows = rows_of(indices, table.shape.rows());
    const int64_t entries = rows.size(), count = offsets.shape.size() - 1,
                  width = table.shape.width();
    if (count < 0) offsets.refuse("needs bags + 1 entries");
    const int64_t* starts = offsets.as<int64_t>();
    const float* weights =
        node.inputs_left() ? node.input("weights").shaped(indices.shape).as<float>() : nullptr;
    const Bags bags{table.data, table.type, width, entries, rows.data(), weights};
    float* sums = node.output<float>(table.shape.with_rows(count));
    const auto start = [&](int64_t bag) {
      return std::clamp<int64_t>(read_once(starts + bag), 0, entries);
    };
    const int64_t grain = ceil_div(2 * rows_in_a_piece(width) * count + 1, entries + count + 1);
    in_pieces(node.queue(), count, grain, [&](int64_t, int64_t begin, int64_t end) {
      for (int64_t bag = begin; bag < end; ++bag)
        maths->layers.sum_bag(bags, start(bag), start(bag + 1), sums + bag * width);
    });
  }
};

}  // namespace ort_optim::cpu
