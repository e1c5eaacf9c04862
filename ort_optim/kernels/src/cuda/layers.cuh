// Lookups of many tables side by side, and the gradient of a softmax.
#pragma once

#include "../lookups.h"
#include "launches.cuh"

namespace ort_optim {
namespace {

struct Summing {
  Bags bags;
  int64_t table_rows, count, step;
  float* sums;
  int log_lanes;
};

// A group of lanes for each bag. An index that is out of range adds nothing: a graph checks those.
template <class T, class At>
__global__ void sum_bags(const __grid_constant__ Several<Summing> all) {
  const Summing& s = all.mine();
  const Bags b = s.bags;
  const Lanes<At> team(s.log_lanes);
  for (int64_t bag = team.number(); bag < s.count; bag += team.count()) {
    const int64_t begin = b.start(bag), end = b.start(bag + 1);
    team.each(b.width, [&](At at) {
      decltype(at.load(s.sums)) sum{};
#pragma unroll 4
      for (int64_t i = begin; i < end; ++i) {
        int64_t row = b.indices ? read_once(b.indices + i) : i;
        row += row < 0 ? s.table_rows : 0;
        if (row < 0 || row >= s.table_rows) continue;
        const auto values = at.load(static_cast<const T*>(b.table) + row * b.width);
        sum = sum + values * (b.weights ? b.weights[i] : 1);
      }
      at.store(s.sums + bag * s.step, sum);
    });
  }
}

void sum_parts(std::vector<LookupPart>& parts, float* sums, int64_t step, const Queue& queue) {
  Launches<Summing> launches;
  for (const LookupPart& part : parts) {
    const Bags& b = part.bags;
    const int64_t count = part.shape.rows();
    with_team(b.width, {b.table, sums + part.column}, step, [&](auto at, int log_lanes) {
      using At = decltype(at);
      const auto kernel = b.type == Type::kFloat  ? sum_bags<float, At>
                          : b.type == Type::kHalf ? sum_bags<Half, At>
                                                  : sum_bags<BFloat, At>;
      launches.add(kernel, blocks_for(count << log_lanes),
                   {b, part.table_rows, count, step, sums + part.column, log_lanes});
    });
  }
  launches.run(queue.stream);
}

// Attention makes NaN of a row in which everything is masked, and then zeroes it.
__global__ void softmax_gradient(const float* y, const float* g, float* result, int64_t rows,
                                 int64_t width, int log_lanes) {
  const Lanes<Single> team(log_lanes);
  for (int64_t row = team.number(); row < rows; row += team.count()) {
    const int64_t first = row * width;
    const auto share = [&](Single at) { return fmaxf(at.load(y + first), 0); };
    const float mean = team.sum(width, [&](Single at) { return share(at) * at.load(g + first); });
    team.each(width, [&](Single at) {
      at.store(result + first, share(at) * (at.load(g + first) - mean));
    });
  }
}

struct SoftmaxGradient : Operator {
  explicit SoftmaxGradient(const Attributes&) {}

  void compute(Node& node) const override {
    const Tensor y = node.input("y");
    const float* g = node.input("g").shaped(y.shape).as<float>();
    float* result = node.output<float>(y.shape);
    if (!y.shape.size()) return;
    const int64_t width = y.shape.rank ? y.shape.sizes[y.shape.rank - 1] : 1;
    const int64_t rows = y.shape.size() / width;
    const int log_lanes = std::min(bits_for(width - 1), 5);
    cuda::launch(softmax_gradient, blocks_for(rows << log_lanes), 1, node.queue().stream,
                 y.as<float>(), g, result, rows, width, log_lanes);
  }
};

}  // namespace
}  // namespace ort_optim
