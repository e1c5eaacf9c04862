// Reads of a table's rows, which are asked for well before they are needed.
#pragma once

#include <numeric>
#include <vector>

#include "../../lookups.h"
#include "../checks.h"

namespace ort_optim::cpu {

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

inline void sum_parts(std::vector<LookupPart>& parts, float* sums, int64_t step,
                      const Queue& queue) {
  const int64_t count = parts[0].shape.rows();
  std::vector<std::vector<int64_t>> checked;
  int64_t work = 1;
  for (LookupPart& part : parts) {
    Bags& bags = part.bags;
    std::vector<int64_t>& rows = checked.emplace_back(bags.entries);
    if (bags.indices) {
      const Tensor indices{"indices", Type::kInt64, Shape::of({bags.entries}),
                           const_cast<int64_t*>(bags.indices)};
      copy_rows(indices, part.table_rows, rows.data());
    } else {
      std::iota(rows.begin(), rows.end(), 0);
    }
    bags.indices = rows.data();
    work = std::max(work, (bags.entries + count) * std::max<int64_t>(bags.width, 16));
  }
  // One table after another, so that its popular rows stay in the cache.
  const int64_t grain = ceil_div(2 * kGrain * count + 1, work), pieces = ceil_div(count, grain);
  in_pieces(queue, parts.size() * pieces, 1, [&](int64_t job, int64_t, int64_t) {
    const LookupPart& part = parts[job / pieces];
    const int64_t begin = job % pieces * grain, end = std::min(begin + grain, count);
    maths->layers.sum_bags(part.bags, begin, end, sums + part.column, step);
  });
}

}  // namespace ort_optim::cpu
