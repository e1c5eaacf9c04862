// Compiled with -DORT_OPTIM_ISA=name and that instruction set's flags. Nothing here but the final
// table may have external linkage, or the linker could give a baseline CPU a wider copy.

#include "maths.h"

#include "layers/attention_loops.h"
#include "layers/depthwise_loops.h"
#include "layers/element_loops.h"
#include "layers/matrix_loops.h"
#include "team.h"
// After team.h, whose packs it uses.
#include "../rules/all.h"

namespace ort_optim::cpu {
namespace {

// How many rows ahead to prefetch, so that about 4 KiB are on their way.
int64_t lookahead(int64_t width) {
  return width <= 64 ? 32 - width / 8 : width <= 256 ? 1024 / width : 4;
}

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

ORT_OPTIM_INLINE float masked(float x, uint32_t mask) {
  return bit_cast<float>(bit_cast<uint32_t>(x) & mask);
}
ORT_OPTIM_INLINE Floats masked(Floats x, uint32_t mask) {
  return bit_cast<Floats>(bit_cast<Words>(x) & mask);
}

// Adds blocks of `kPacks` packs of columns in registers while they fit, and returns the next
// column. Where a run ends cannot be predicted, so each entry stores the sum so far, and the first
// of a run clears it with a mask.
template <bool kIndirect, class At, int kWidth, int kPacks>
int64_t add_columns(const CoalesceTask& task, const Runs runs, int64_t from, int64_t to,
                    float* sums, int64_t column) {
  const int64_t width = task.width, ahead = kPacks * kWidth > 32 ? kMostAhead / 2 : kMostAhead;
  const uint64_t positions = (uint64_t{1} << runs.position_bits) - 1;
  for (; column + kPacks * kWidth <= width; column += kPacks * kWidth) {
    const float* values = task.values + column;
    const int64_t step = task.values_step;
    const auto source = [&](uint64_t key) {
      return values +
             (kIndirect && runs.bags ? runs.bags[key & positions] : key & positions) * step;
    };
    decltype(At().load(sums)) packs[kPacks] = {};
    float* sum = sums + column;
    uint64_t previous = runs.entries[from];
    for (int64_t entry = from; entry < to; ++entry) {
      const uint64_t key = runs.entries[entry];
      const int64_t same = -static_cast<int64_t>((key ^ previous) <= positions);
      previous = key;
      sum += width & ~same;
      if (!kIndirect || !runs.bags)
        Thread().prefetch(source(runs.entries[entry + ahead]), kPacks * kWidth);
      const float* row = source(key);
      const float factor = kIndirect && runs.factors ? runs.factors[key & positions] : 1;
#pragma GCC unroll 8
      for (int i = 0; i < kPacks; ++i) {
        packs[i] =
            masked(packs[i], static_cast<uint32_t>(same)) + At{i * kWidth}.load(row) * factor;
        At{i * kWidth}.store(sum, packs[i]);
      }
    }
  }
  return column;
}

template <bool kIndirect>
ORT_OPTIM_LOOP void add_runs(const CoalesceTask& task, const Runs& runs, int64_t from, int64_t to,
                             float* sums) {
  int64_t column = add_columns<kIndirect, Wide, kLanes, 8>(task, runs, from, to, sums, 0);
  column = add_columns<kIndirect, Wide, kLanes, 4>(task, runs, from, to, sums, column);
  column = add_columns<kIndirect, Wide, kLanes, 2>(task, runs, from, to, sums, column);
  column = add_columns<kIndirect, Wide, kLanes, 1>(task, runs, from, to, sums, column);
  column = add_columns<kIndirect, Single, 1, 2>(task, runs, from, to, sums, column);
  add_columns<kIndirect, Single, 1, 1>(task, runs, from, to, sums, column);
}

// A row too wide for the registers is best read from start to end.
ORT_OPTIM_LOOP void add_wide_runs(const CoalesceTask& task, const Runs& given, int64_t from,
                                  int64_t to, float* sum) {
  const Runs runs = given;
  const int64_t width = task.width, ahead = lookahead(width);
  const uint64_t positions = (uint64_t{1} << runs.position_bits) - 1;
  const auto source = [&, values = task.values, step = task.values_step](uint64_t key) {
    return values + (runs.bags ? runs.bags[key & positions] : key & positions) * step;
  };
  for (int64_t entry = from; entry < to; ++entry) {
    const uint64_t key = runs.entries[entry];
    const float *row = source(key), *later = source(runs.entries[entry + ahead]);
    const float factor = runs.factors ? runs.factors[key & positions] : 1;
    const bool same = entry > from && (key ^ runs.entries[entry - 1]) <= positions;
    if (entry > from && !same) sum += width;
    Thread().each(width, [&](auto at) {
      __builtin_prefetch(later + at.column);
      at.store(sum, masked(at.load(sum), -uint32_t{same}) + at.load(row) * factor);
    });
  }
}

void sum_rows(const CoalesceTask& task, const Runs& runs, int64_t begin, int64_t end, float* sums) {
  if (begin == end) return;
  if (task.gradient != Gradient::kRows) {
    const auto narrow = runs.bags || runs.factors ? add_runs<true> : add_runs<false>;
    const auto add = task.width > 8 * kLanes && task.width >= 96 ? add_wide_runs : narrow;
    return add(task, runs, runs.starts[begin], runs.starts[end], sums);
  }
  const int64_t width = task.width, step = task.values_step, ahead = lookahead(width);
  for (int64_t i = begin; i < end; ++i, sums += width) {
    if (i + ahead < end) Thread().prefetch(task.values + runs.rows[i + ahead] * step, width);
    memcpy(sums, task.values + runs.rows[i] * step, width * sizeof(float));
  }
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

template <class Chosen, class = void>
constexpr bool kHasStages = false;
template <class Chosen>
constexpr bool kHasStages<Chosen, std::void_t<decltype(std::declval<const Chosen&>().is_plain())>> =
    true;

// `grad` starts at row `begin`. Rows up to `known` may be prefetched. A `kWidth` of 0 is any.
template <class Chosen, int kWidth = 0>
ORT_OPTIM_LOOP void apply_to_rows(const UpdateTask& task, const float* grad, int64_t begin,
                                  int64_t end, int64_t known) {
  const Chosen rule(task);
  const int64_t* rows = task.rows;
  const int64_t width = kWidth ? kWidth : task.width, ahead = lookahead(width);
  const uint64_t last = task.table_rows - 1;
  const auto span = [&](int64_t i) {
    // The rows were checked, but a host that feeds them itself may have changed them since.
    const uint64_t given = rows ? read_once(rows + i) : i;
    const int64_t row = given < last ? given : last;
    return Span{row, row * width, width, grad + (i - begin) * width};
  };
  const auto prefetch = [&](int64_t i) {
    if (rows && i + ahead < known) rule.prefetch(Thread(), span(i + ahead));
  };
  if constexpr (kHasStages<Chosen>) {
    if (kWidth || rule.is_plain()) {
      for (int64_t first = begin; first < end; first += kLanes) {
        const int64_t count = end - first < kLanes ? end - first : kLanes;
        Floats sums{};
        for (int64_t i = 0; i < count; ++i) {
          sums[i] = rule.accumulate(Thread(), span(first + i));
        }
        const Floats rates = rule.rates(sums);
        for (int64_t i = 0; i < count; ++i) {
          prefetch(first + i);
          rule.move(Thread(), span(first + i), rates[i]);
        }
      }
      return;
    }
  }
  for (int64_t i = begin; i < end; ++i) {
    prefetch(i);
    rule.apply(Thread(), span(i));
  }
}

// Loops of a fixed width are unrolled whole.
template <class Chosen>
auto loop_over_rows(const UpdateTask& task) {
  if constexpr (kHasStages<Chosen>) {
    switch (Chosen(task).is_plain() ? task.width : 0) {
      case 16:
        return apply_to_rows<Chosen, 16>;
      case 32:
        return apply_to_rows<Chosen, 32>;
      case 64:
        return apply_to_rows<Chosen, 64>;
    }
  }
  return apply_to_rows<Chosen>;
}

void update(const UpdateTask& task, int64_t begin, int64_t end) {
  with_kernel(task, [&](auto tag) {
    using Chosen = typename decltype(tag)::type;
    if constexpr (!Chosen::kRowwise) {
      if (!task.rows) return apply_to_elements<Chosen>(task, begin, end);
    }
    loop_over_rows<Chosen>(task)(task, task.grad + begin * task.width, begin, end, end);
  });
}

void sum_and_update(const CoalesceTask& gradient, const Runs& runs, const UpdateTask& task,
                    int64_t begin, int64_t end) {
  alignas(64) float sums[kBlockFloats];
  const int64_t fitting = kBlockFloats / task.width, block = fitting < 64 ? fitting : 64;
  with_kernel(task, [&](auto tag) {
    const auto apply = loop_over_rows<typename decltype(tag)::type>(task);
    for (int64_t first = begin; first < end; first += block) {
      const int64_t last = first + block < end ? first + block : end;
      sum_rows(gradient, runs, first, last, sums);
      apply(task, sums, first, last, end);
    }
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
#define ORT_OPTIM_ISA_NAME "neon"
#else
#define ORT_OPTIM_ISA_NAME ORT_OPTIM_TEXT(ORT_OPTIM_ISA)
#endif

// clang-format off
const Maths ORT_OPTIM_ISA = {
    ORT_OPTIM_ISA_NAME, squares, sum_rows, sum_and_update, update, sweep_due, sweep,
    {depthwise, depthwise_input, depthwise_weights,
     kLanes, kStrip, kBlockColumns, kMatrixScratch + Product::kMostSums,
     has_bfloat, multiply_matrices, multiply_listed, attend,
     batch_norm, batch_norm_gradient, layer_norm, layer_norm_gradient,
     activate, rotate, softmax_gradient, cross_entropy, sum_bags}};
// clang-format on

}  // namespace ort_optim::cpu
