// Compiled with -DORT_OPTIM_ISA=name and that instruction set's flags. Nothing here but the final
// table may have external linkage, or the linker could give a baseline CPU a wider copy.

#include "maths.h"

#include "team.h"
// After team.h, whose packs it uses.
#include "../rules/all.h"

// Inlines the lambdas too, so that a rule's scalars stay in registers.
#define ORT_OPTIM_LOOP __attribute__((flatten, noinline))

namespace ort_optim::cpu {
namespace {

// How many rows ahead to prefetch, so that about 4 KiB are on their way.
int64_t lookahead(int64_t width) { return width <= 64 ? 16 : width <= 256 ? 1024 / width : 4; }

ORT_OPTIM_LOOP float squares(const float* values, int64_t size, float scale) {
  // Four chains, since one addition takes several cycles.
  const int64_t quarter = size / (4 * kLanes) * kLanes;
  Floats sums[4] = {};
  for (int64_t column = 0; column < 4 * quarter; column += 4 * kLanes) {
    for (int i = 0; i < 4; ++i) {
      const Floats g = Wide{column + i * kLanes}.load(values) * scale;
      sums[i] += g * g;
    }
  }
  return total((sums[0] + sums[1]) + (sums[2] + sums[3])) +
         Thread().sum(size - 4 * quarter, [&](auto at) {
           const auto g = at.load(values + 4 * quarter) * scale;
           return g * g;
         });
}

// Sums the entries of one run after another, in the order that they were given.
template <bool kIndirect>
class RowAdder {
 public:
  RowAdder(const CoalesceTask& task, const Runs& runs, int64_t last_entry)
      : runs_(runs),
        values_(task.values),
        width_(task.width),
        last_entry_(last_entry),
        ahead_(lookahead(width_)) {}

  void add(int64_t begin, int64_t end, float* sum) const {
    // A long run goes in pieces that stay in cache while each block of columns is added.
    for (int64_t from = begin; from < end; from += kPiece) {
      const int64_t to = from + kPiece < end ? from + kPiece : end;
      int64_t column = columns<Wide, kLanes, 8>(from, to, from > begin, sum, 0);
      column = columns<Wide, kLanes, 2>(from, to, from > begin, sum, column);
      column = columns<Wide, kLanes, 1>(from, to, from > begin, sum, column);
      columns<Single, 1, 1>(from, to, from > begin, sum, column);
    }
  }

 private:
  static constexpr int64_t kPiece = 16;

  uint64_t position(int64_t entry) const { return runs_.entries[entry] & runs_.position_mask; }

  const float* source(uint64_t position) const {
    return values_ + (kIndirect && runs_.bags ? runs_.bags[position] : position) * width_;
  }

  // Adds blocks of `kPacks` packs in registers while they fit, and returns the next column.
  template <class At, int kWidth, int kPacks>
  int64_t columns(int64_t from, int64_t to, bool resume, float* sum, int64_t column) const {
    for (; column + kPacks * kWidth <= width_; column += kPacks * kWidth) {
      decltype(At().load(sum)) sums[kPacks];
#pragma GCC unroll 8
      for (int i = 0; i < kPacks; ++i) {
        sums[i] = resume ? At{column + i * kWidth}.load(sum) : decltype(At().load(sum)){};
      }
      for (int64_t entry = from; entry < to; ++entry) {
        const int64_t next = entry + ahead_ < last_entry_ ? entry + ahead_ : last_entry_;
        Thread().prefetch(source(position(next)) + column, kPacks * kWidth);
        const float* row = source(position(entry)) + column;
        const float factor = kIndirect && runs_.factors ? runs_.factors[position(entry)] : 1;
#pragma GCC unroll 8
        for (int i = 0; i < kPacks; ++i) sums[i] += At{i * kWidth}.load(row) * factor;
      }
#pragma GCC unroll 8
      for (int i = 0; i < kPacks; ++i) At{column + i * kWidth}.store(sum, sums[i]);
    }
    return column;
  }

  Runs runs_;
  const float* values_;
  int64_t width_, last_entry_, ahead_;
};

template <bool kIndirect>
ORT_OPTIM_LOOP void add_runs(const CoalesceTask& task, const Runs& runs, int64_t begin,
                             int64_t end) {
  const RowAdder<kIndirect> adder(task, runs, runs.starts[end] - 1);
  float* sum = task.summed + begin * task.width;
  for (int64_t i = begin, width = task.width; i < end; ++i, sum += width) {
    adder.add(runs.starts[i], runs.starts[i + 1], sum);
  }
}

void copy_rows(const CoalesceTask& task, int64_t begin, int64_t end) {
  const int64_t width = task.width, ahead = lookahead(width);
  for (int64_t i = begin; i < end; ++i) {
    if (i + ahead < end) Thread().prefetch(task.values + task.rows[i + ahead] * width, width);
    memcpy(task.summed + i * width, task.values + task.rows[i] * width, width * sizeof(float));
  }
}

float sum_rows(const CoalesceTask& task, const Runs& runs, int64_t begin, int64_t end) {
  if (task.gradient == Gradient::kRows) {
    copy_rows(task, begin, end);
  } else if (runs.bags || runs.factors) {
    add_runs<true>(task, runs, begin, end);
  } else {
    add_runs<false>(task, runs, begin, end);
  }
  if (!task.reporting.finite && !task.reporting.norm) return 0;
  const float scale = 1 / *task.reporting.loss_scale;
  return squares(task.summed + begin * task.width, (end - begin) * task.width, scale);
}

template <class Chosen>
ORT_OPTIM_LOOP void apply_to_elements(const UpdateTask& task, int64_t begin, int64_t end) {
  const Chosen rule(task);
  const float* grad = task.rows ? nullptr : task.grad;
  const auto span = [&](int64_t first, int64_t width) {
    return Span{0, first, width, grad ? grad + first : nullptr};
  };
  // The hardware's prefetcher stops at every page.
  constexpr int64_t kStride = 64, kAhead = 256;
  for (int64_t first = begin; first < end; first += kStride) {
    if (first + kAhead + kStride <= end) {
      rule.prefetch(Thread(), span(first + kAhead, kStride));
      if (grad) Thread().prefetch(grad + first + kAhead, kStride);
    }
    rule.apply(Thread(), span(first, end - first < kStride ? end - first : kStride));
  }
}

template <class Chosen>
ORT_OPTIM_LOOP void apply_to_rows(const UpdateTask& task, int64_t begin, int64_t end) {
  const Chosen rule(task);
  const int64_t* rows = task.rows;
  const float* grad = task.grad;
  const int64_t width = task.width, ahead = rows ? lookahead(width) : 0;
  const uint64_t last = task.table_rows - 1;
  const auto span = [&](int64_t i) {
    // The rows were checked, but a host that feeds them itself may have changed them since.
    const uint64_t given = rows ? read_once(rows + i) : i;
    const int64_t row = given < last ? given : last;
    return Span{row, row * width, width, grad + i * width};
  };
  for (int64_t i = begin - ahead; i < end; ++i) {
    if (rows && i + ahead < end) rule.prefetch(Thread(), span(i + ahead));
    if (i >= begin) rule.apply(Thread(), span(i));
  }
}

void update(const UpdateTask& task, int64_t begin, int64_t end) {
  with_kernel(task, [&](auto tag) {
    using Chosen = typename decltype(tag)::type;
    if constexpr (!Chosen::kRowwise) {
      if (!task.rows) return apply_to_elements<Chosen>(task, begin, end);
    }
    apply_to_rows<Chosen>(task, begin, end);
  });
}

bool sweep_due(const UpdateTask& task) {
  bool due = false;
  with_sweep(task, [&](auto tag) { due = typename decltype(tag)::type(task).due(); });
  return due;
}

void sweep(const UpdateTask& task, int64_t begin, int64_t end) {
  with_sweep(task,
             [&](auto tag) { apply_to_elements<typename decltype(tag)::type>(task, begin, end); });
}

}  // namespace

#define ORT_OPTIM_TEXT_OF(name) #name
#define ORT_OPTIM_TEXT(name) ORT_OPTIM_TEXT_OF(name)
#ifdef __aarch64__
const Maths ORT_OPTIM_ISA = {"neon", squares, sum_rows, update, sweep_due, sweep};
#else
const Maths ORT_OPTIM_ISA = {
    ORT_OPTIM_TEXT(ORT_OPTIM_ISA), squares, sum_rows, update, sweep_due, sweep};
#endif

}  // namespace ort_optim::cpu
