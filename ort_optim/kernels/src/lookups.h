// `LookupBags`: each bag's sum, as float32. Bad offsets give wrong sums, which a graph refuses.
//
// With `parts`, several lookups side by side, as `Concat` would put them. A part has so many
// `inputs`: a matrix as it is; a table and indices; those and offsets; or those and weights.
#pragma once

#include <utility>
#include <vector>

#include "operators.h"

namespace ort_optim {

inline Tensor table_of(Node& node) {
  const Tensor table = node.input("table").of_type({Type::kFloat, Type::kHalf, Type::kBFloat});
  if (!table.shape.rank || !table.shape.size()) table.refuse("has no rows");
  return table;
}

struct LookupPart {
  Shape shape;  // Of its sums.
  Bags bags;
  int64_t table_rows, column;
};

// `kSum` writes the parts' sums into rows that are `step` apart.
template <void kSum(std::vector<LookupPart>&, float* sums, int64_t step, const Queue&)>
class LookupBags : public Operator {
 public:
  explicit LookupBags(const Attributes& attributes) {
    for (int64_t i = 0, count = attributes.integer("parts", 0, 0); i < count; ++i) {
      inputs_.push_back(attributes.part("part", i).required("inputs"));
    }
  }

  void compute(Node& node) const override {
    std::vector<LookupPart> parts;
    for (const int64_t inputs : inputs_) parts.push_back(read(node, inputs));
    if (parts.empty()) parts.push_back(read(node, std::max<int64_t>(node.inputs_left(), 3)));
    const int64_t count = parts[0].shape.rows();
    int64_t width = 0;
    for (LookupPart& part : parts) {
      if (part.shape.rows() != count) throw std::invalid_argument("its parts differ in length");
      part.column = std::exchange(width, width + part.bags.width);
    }
    float* sums = node.output<float>(inputs_.empty() ? parts[0].shape : Shape::of({count, width}));
    kSum(parts, sums, width, node.queue());
  }

 private:
  static LookupPart read(Node& node, int64_t inputs) {
    const Tensor table = inputs > 1 ? table_of(node) : node.input("matrix").of_type({Type::kFloat});
    Bags bags{table.data, table.type, table.shape.width(), table.shape.rows(), {}, {}, {}};
    if (inputs > 1) {
      const Tensor indices = node.input("indices");
      bags.entries = indices.shape.size(), bags.indices = indices.as<int64_t>();
    }
    int64_t count = bags.entries;
    if (inputs > 2) {
      const Tensor offsets = node.input("offsets");
      if (!offsets.shape.size()) offsets.refuse("needs bags + 1 entries");
      bags.starts = offsets.as<int64_t>(), count = offsets.shape.size() - 1;
    }
    if (inputs > 3) {
      bags.weights = node.input("weights").shaped(Shape::of({bags.entries})).as<float>();
    }
    return {table.shape.with_rows(count), bags, table.shape.rows(), 0};
  }

  std::vector<int64_t> inputs_;
};

}  // namespace ort_optim
