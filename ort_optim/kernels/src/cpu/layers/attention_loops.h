// The loops of attention, a block of queries at a time. Only maths.cpp includes this.
#pragma once

#include "element_loops.h"
#include "packing.h"

namespace ort_optim::cpu {
namespace {

// Rows in scratch, each a whole number of vectors.
struct Padded {
  float* data;
  int64_t step;

  float* row(int64_t number) const { return data + number * step; }
  Padded from(int64_t first_row, int64_t column = 0) const {
    return {row(first_row) + column, step};
  }
  Strided plain() const { return {data, step, 1}; }
  Strided turned() const { return {data, 1, step}; }
};

// c = a * b, or c += a * b, for matrices that are in the cache already, so that nothing is packed.
__attribute__((noinline)) void multiply_near(Strided a, Padded b, Padded c, int64_t rows,
                                             int64_t columns, int64_t depth, bool add = false) {
  constexpr int64_t kDepth = 96;  // So much of a strip of b stays in the first-level cache.
  Tile t;
  t.a_step = a.column_step, t.b_step = b.step, t.start_step = t.c_step = c.step;
  for (int64_t j = 0; j < columns; j += kStrip) {
    t.packs = whole_vectors(columns - j) / kLanes;
    for (int64_t k = 0; k < depth || !k; k += kDepth) {
      t.b = b.row(k) + j, t.depth = depth - k < kDepth ? depth - k : kDepth;
      for (int64_t row = 0; row < rows; row += kTileRows) {
        const float* first = a.data + row * a.row_step + k * a.column_step;
        t.height = rows - row, t.c = c.row(row) + j, t.start = add || k ? t.c : nullptr;
        for (int i = 0; i < kTileRows; ++i) t.rows[i] = first + (i < t.height ? i * a.row_step : 0);
        multiply_tile<Apart>(t);
      }
    }
  }
}

ORT_OPTIM_INLINE void copy_rows(const float* from, int64_t from_step, int64_t rows, int64_t width,
                                float* to, int64_t to_step) {
  for (int64_t row = 0; row < rows; ++row) {
    Thread().each(width,
                  [&](auto at) { at.store(to + row * to_step, at.load(from + row * from_step)); });
  }
}

ORT_OPTIM_INLINE void copy_turned(const float* from, int64_t rows, int64_t width, Padded to) {
  for (int64_t row = 0; row < rows; row += 4) {
    const float* four[4];
    for (int n = 0; n < 4; ++n) four[n] = from + (row + n < rows ? row + n : row) * width;
    turn_four(four, width, to.data + row, to.step);
  }
}

// A row of a matrix that may be broadcast, or be missing.
struct MaskRow {
  const float* data;
  float same;

  MaskRow(const Strided& matrix, int64_t row, int64_t column, float missing)
      : data(nullptr), same(missing) {
    if (matrix.data && matrix.column_step) data = matrix.data + row * matrix.row_step + column;
    if (matrix.data && !matrix.column_step) same = matrix.data[row * matrix.row_step];
  }

  template <class At>
  ORT_OPTIM_INLINE auto operator()(At at) const {
    return data ? at.load(data) : decltype(at.load(data)){} + same;
  }
};

class Attending {
 public:
  Attending(const Attention& attention, float* scratch) : a_(attention) {
    const auto take = [&](int64_t rows, int64_t step) {
      const Padded taken{scratch, step};
      scratch += rows * step;
      return taken;
    };
    // An odd number of cache lines, so that the rows of a tile do not evict one another.
    const int64_t across = (a_.columns + 15) / 16 * 16 | 16;
    const int64_t depth = whole_vectors(a_.depth), width = whole_vectors(a_.width);
    float* const start = scratch;
    scores_ = take(kRows, across), weights_ = take(kRows, across), live_ = take(1, across).data;
    turned_keys_ = take(a_.depth, across), queries_ = take(kRows, depth);
    result_ = take(kRows, a_.backward ? depth : width);
    if (a_.backward) {
      turned_values_ = take(a_.width, across), g_ = take(kRows, width);
      keys_ = take(a_.columns, depth);
      dkeys_ = take(a_.columns, depth), dvalues_ = take(a_.columns, width);
    } else {
      values_ = take(a_.columns, width);
    }
    memset(start, 0, sizeof(float) * (scratch - start));
  }

  ORT_OPTIM_INLINE void run() {
    copy_turned(a_.keys, a_.columns, a_.depth, turned_keys_);
    if (a_.backward) {
      copy_turned(a_.values, a_.columns, a_.width, turned_values_);
      copy_rows(a_.keys, a_.depth, a_.columns, a_.depth, keys_.data, keys_.step);
    } else {
      copy_rows(a_.values, a_.width, a_.columns, a_.width, values_.data, values_.step);
    }
    const int64_t blocks = (a_.rows + kRows - 1) / kRows;
    for (int64_t job = a_.part; job < blocks * a_.head_count; job += a_.parts) {
      const Head& head = a_.heads[job % a_.head_count];
      first_ = job / a_.head_count * kRows;
      rows_ = a_.rows - first_ < kRows ? a_.rows - first_ : kRows;
      read_masks(head);
      softmax(head);
      a_.backward ? backward(head) : forward(head);
    }
    if (!a_.backward) return;
    copy_rows(dkeys_.data, dkeys_.step, a_.columns, a_.depth, a_.dkeys, a_.depth);
    copy_rows(dvalues_.data, dvalues_.step, a_.columns, a_.width, a_.dvalues, a_.width);
  }

 private:
  static constexpr int64_t kRows = Attention::kRows;
  // A key whose mask is so far below the highest of its row gets no weight, and is passed over.
  static constexpr float kFar = 6e4f;

  // Leaves the block's mask in `weights_`, and finds the keys that any of its rows can see.
  ORT_OPTIM_INLINE void read_masks(const Head& head) {
    from_ = 0, count_ = a_.columns, has_mask_ = head.mask.data || head.places.data;
    for (bool& is_empty : is_empty_) is_empty = false;
    if (!has_mask_) return;
    memset(live_, 0, sizeof(float) * a_.columns);
    for (int64_t i = 0, row = first_; i < rows_; ++i, ++row) {
      const MaskRow mask(head.mask, row, 0, 0), places(head.places, row, 0, 0);
      const float low = MaskRow(head.first, row, 0, -INFINITY).same, hidden = a_.hidden;
      const float high = MaskRow(head.last, row, 0, INFINITY).same;
      float *const own = weights_.row(i), *const live = live_;
      // A NaN counts as the highest, so as not to be hidden.
      const float most = Thread().largest(a_.columns, [&](auto at) {
        using F = decltype(mask(at));
        const F place = places(at), inside = place < low ? F{} + hidden : mask(at);
        const F value = place > high ? F{} + hidden : inside;
        at.store(own, value);
        return value == value ? value : F{} + INFINITY;
      });
      if ((is_empty_[i] = most <= a_.masked)) continue;
      Thread().each(a_.columns, [&](auto at) {
        at.store(live, at.load(own) < most - kFar ? at.load(live) : decltype(at.load(live)){} + 1);
      });
    }
    int64_t end = a_.columns;
    while (end && !live_[end - 1]) --end;
    while (from_ < end && !live_[from_]) ++from_;
    from_ = from_ / kLanes * kLanes, end = whole_vectors(end);
    count_ = (end < a_.columns ? end : a_.columns) - from_;
  }

  // Leaves it in `weights_`, for the keys that are seen.
  ORT_OPTIM_INLINE void softmax(const Head& head) {
    const float* queries = head.queries + first_ * a_.depth;
    copy_rows(queries, a_.depth, rows_, a_.depth, queries_.data, queries_.step);
    multiply_near(queries_.plain(), turned_keys_.from(0, from_), scores_, rows_, count_, a_.depth);
    const float scale = a_.scale;
    const bool has_mask = has_mask_;
    for (int64_t i = 0; i < rows_; ++i) {
      float *const scores = scores_.row(i), *const weights = weights_.row(i) + from_;
      if (is_empty_[i]) {
        memset(weights, 0, sizeof(float) * count_);
        continue;
      }
      const MaskRow keep(head.keep, first_ + i, from_, 1);
      const float most = Thread().largest(count_, [&](auto at) {
        auto score = at.load(scores) * scale * keep(at);
        if (has_mask) score += at.load(weights);
        at.store(scores, score);
        return score;
      });
      const float factor = 1 / Thread().sum(count_, [&](auto at) {
        const auto weight = exponential(at.load(scores) - most);
        at.store(weights, weight);
        return weight;
      });
      Thread().each(count_, [&](auto at) { at.store(weights, at.load(weights) * factor); });
    }
  }

  ORT_OPTIM_INLINE void forward(const Head& head) {
    for (int64_t i = 0; head.dropout.data && i < rows_; ++i) {
      const MaskRow dropout(head.dropout, first_ + i, from_, 1);
      float* const weights = weights_.row(i) + from_;
      Thread().each(count_, [&](auto at) { at.store(weights, at.load(weights) * dropout(at)); });
    }
    multiply_near(weights_.from(0, from_).plain(), values_.from(from_), result_, rows_, a_.width,
                  count_);
    copy_rows(result_.data, result_.step, rows_, a_.width, head.result + first_ * a_.width,
              a_.width);
  }

  ORT_OPTIM_INLINE void backward(const Head& head) {
    copy_rows(head.g + first_ * a_.width, a_.width, rows_, a_.width, g_.data, g_.step);
    multiply_near(g_.plain(), turned_values_.from(0, from_), scores_, rows_, count_, a_.width);
    const float scale = a_.scale;
    for (int64_t i = 0; i < rows_; ++i) {
      const MaskRow dropout(head.dropout, first_ + i, from_, 1),
          keep(head.keep, first_ + i, from_, 1);
      float *const scores = scores_.row(i), *const weights = weights_.row(i) + from_;
      float* const dmask = head.dmask ? head.dmask + (first_ + i) * a_.columns : nullptr;
      if (dmask) memset(dmask, 0, sizeof(float) * a_.columns);
      const auto dweight = [&](auto at) { return at.load(scores) * dropout(at); };
      const float mean =
          Thread().sum(count_, [&](auto at) { return at.load(weights) * dweight(at); });
      Thread().each(count_, [&](auto at) {
        const auto weight = at.load(weights), dscore = weight * (dweight(at) - mean);
        if (dmask) at.store(dmask + from_, dscore);
        at.store(scores, dscore * scale * keep(at));
        if (head.dropout.data) at.store(weights, weight * dropout(at));
      });
    }
    multiply_near(weights_.from(0, from_).turned(), g_, dvalues_.from(from_), count_, a_.width,
                  rows_, true);
    multiply_near(scores_.turned(), queries_, dkeys_.from(from_), count_, a_.depth, rows_, true);
    multiply_near(scores_.plain(), keys_.from(from_), result_, rows_, a_.depth, count_);
    copy_rows(result_.data, result_.step, rows_, a_.depth, head.result + first_ * a_.depth,
              a_.depth);
  }

  const Attention a_;
  Padded scores_{}, weights_{}, turned_keys_{}, turned_values_{}, keys_{}, values_{}, queries_{},
      g_{}, result_{}, dkeys_{}, dvalues_{};
  float* live_;
  int64_t first_ = 0, rows_ = 0, from_ = 0, count_ = 0;  // The block's queries, and its keys.
  bool has_mask_ = false, is_empty_[kRows] = {};
};

ORT_OPTIM_LOOP void attend(const Attention& attention, float* scratch) {
  Attending(attention, scratch).run();
}

}  // namespace
}  // namespace ort_optim::cpu
