// How a step is judged, on any device. The codes mirror graph/contract.py.
#pragma once

#include <cfloat>
#include <cmath>

#include "tasks.h"

namespace ort_optim {

enum Cause : int {
  kNone,
  kStep,
  kLossScale,
  kIndex,
  kOffsets,
  kRate,
  kNonfinite,
  kOverflow,
  kNorm
};
constexpr int64_t kStatusBase = 100;

// Of two causes, the one to report.
static ORT_OPTIM_INLINE int first_cause(int a, int b) { return !a || (b && b < a) ? b : a; }

static ORT_OPTIM_INLINE int value_cause(float g) {
  return g * g <= FLT_MAX ? kNone : fabsf(g) <= FLT_MAX ? kOverflow : kNonfinite;
}

static ORT_OPTIM_INLINE bool is_padding(const CoalesceTask& task, int64_t index) {
  return task.padded && index == task.padding_idx;
}

static ORT_OPTIM_INLINE bool in_table(const CoalesceTask& task, int64_t index) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(task.table_rows);
}

// The gate: `begin`, `take` each pair in order, then `finish`.
struct Verdict {
  int64_t status;
  float squares;

  // The lowest cause is kept, at its lowest index.
  ORT_OPTIM_INLINE void refuse(int cause, int64_t index) {
    const int held = static_cast<int>(status % kStatusBase);
    const int64_t own = index * kStatusBase + cause;
    if (first_cause(held, cause) != held || (cause == held && own < status)) status = own;
  }

  ORT_OPTIM_INLINE void begin(const GateTask& task) {
    status = 0;
    squares = 0;
    const float inverse = 1 / *task.loss_scale;
    if (*task.step < 1) refuse(kStep, 0);
    if (!(inverse > 0 && inverse <= FLT_MAX)) refuse(kLossScale, 0);
  }

  ORT_OPTIM_INLINE void take(const GateTask& task, int64_t pair, float first, float second) {
    if (pair >= task.groups) {
      const int64_t reported = static_cast<int64_t>(first);
      refuse(static_cast<int>(reported % kStatusBase), reported / kStatusBase);
      squares += second;
    } else if (task.finite && !(first >= 0 && first <= FLT_MAX && second >= 0 && second < 1)) {
      refuse(kRate, pair);
    }
  }

  ORT_OPTIM_INLINE void finish(const GateTask& task) {
    float scale = 1 / *task.loss_scale;
    if (task.clip_norm > 0) {
      scale *= fminf(task.clip_norm / (sqrtf(squares) + 1e-6f), 1.0f);
      if (task.finite && !(squares <= FLT_MAX)) refuse(kNorm, 0);
    }
    *task.status = status;
    *task.scale = scale;
  }
};

static ORT_OPTIM_INLINE void write_report(const Reporting& to, int index_cause, int value_cause,
                                          float squares) {
  Verdict verdict{0, 0};
  if (to.continues) verdict = {static_cast<int64_t>(to.report[0]), to.report[1]};
  verdict.refuse(first_cause(index_cause, to.finite ? value_cause : kNone), to.parameter);
  to.report[0] = static_cast<float>(verdict.status);
  to.report[1] = to.norm ? verdict.squares + squares : 0.0f;
}

}  // namespace ort_optim
