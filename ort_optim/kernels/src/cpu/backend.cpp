// The CPU backend: picks an instruction set, and splits each task among threads.

#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "checks.h"

#ifdef ORT_OPTIM_X86_VARIANTS
#include <cpuid.h>
#endif

namespace ort_optim {
namespace cpu {
namespace {

// The widest set that this CPU runs, or the one that ORT_OPTIM_ISA names; null if it cannot.
const Maths* choose_maths() {
  const Maths* available[3] = {&baseline};
#ifdef ORT_OPTIM_X86_VARIANTS
  // Not __builtin_cpu_supports, which in Zig's wheels is a stub that finds nothing.
  constexpr unsigned kNeeded = bit_OSXSAVE | bit_FMA | bit_F16C, kYmm = 0x6, kZmm = 0xe6;
  unsigned basic = 0, extended = 0, saved = 0, other;
  __get_cpuid(1, &other, &other, &basic, &other);
  __get_cpuid_count(7, 0, &other, &extended, &other, &other);
  // The registers that the operating system saves.
  if ((basic & kNeeded) == kNeeded) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(other) : "c"(0));
  if (extended & bit_AVX2 && (saved & kYmm) == kYmm) available[1] = &avx2;
  if (available[1] && extended & bit_AVX512F && (saved & kZmm) == kZmm) available[2] = &avx512;
#endif
  const char* wanted = getenv("ORT_OPTIM_ISA");
  const Maths* chosen = nullptr;
  for (const Maths* maths : available) {
    if (maths && (!wanted || !*wanted || !strcmp(wanted, maths->name))) chosen = maths;
  }
  return chosen;
}

void report(const Reporting& reporting, Finding finding) {
  write_report(reporting, kNone, finding.cause, finding.squares);
}

// `rows` need not come from CoalesceGradient, and two threads must never share one.
int64_t checked_count(const UpdateTask& task) {
  const int64_t count = read_once(task.count);
  bool sound = count >= 0 && count <= task.capacity;
  if (sound && count) {
    sound = task.rows[0] >= 0 && task.rows[count - 1] < task.table_rows;
    for (int64_t i = 1; i < count; ++i) sound &= task.rows[i - 1] < task.rows[i];
  }
  if (!sound) throw std::invalid_argument("'rows' must hold 'count' ascending rows of the table");
  return count;
}

}  // namespace

const Maths* const maths = choose_maths();

}  // namespace cpu

namespace backend {

using namespace cpu;

const bool kOnGpu = false;

const char* variant() { return maths ? maths->name : nullptr; }

size_t workspace_bytes(const CheckTask& task) {
  return ceil_div(task.size, kGrain) * sizeof(Finding);
}

size_t workspace_bytes(const CoalesceTask& task) {
  Workspace measure(nullptr);
  const Coalescer coalescer(task, measure);
  return measure.bytes();
}

void run(const CheckTask& task, void* workspace, const Queue& queue) {
  const Reporting& reporting = task.reporting;
  Finding* findings = static_cast<Finding*>(workspace);
  const int64_t size = reporting.finite || reporting.norm ? task.size : 0;
  in_pieces(queue, size, kGrain, [&](int64_t piece, int64_t begin, int64_t end) {
    findings[piece] = examine(reporting, task.values + begin, end - begin);
  });
  report(reporting, together(findings, ceil_div(size, kGrain)));
}

void run(const CoalesceTask& task, void* workspace, const Queue& queue) {
  Workspace pieces(workspace);
  Coalescer coalescer(task, pieces);
  const int cause = coalescer.order(queue);
  *task.count = coalescer.count();
  if (cause) return write_report(task.reporting, cause, kNone, 0);
  std::copy_n(coalescer.runs().rows, coalescer.count(), task.rows);
  in_pieces(queue, coalescer.kept(), rows_in_a_piece(task.width),
            [&](int64_t, int64_t from, int64_t to) { coalescer.sum(from, to); });
  report(task.reporting, coalescer.found());
}

void run(const GateTask& task, const Queue&) {
  Verdict verdict;
  verdict.begin(task);
  for (int64_t i = 0; i < task.pair_count; ++i) {
    verdict.take(task, i, *task.pairs[i].first, *task.pairs[i].second);
  }
  verdict.finish(task);
}

void run(const UpdateTask& task, const Queue& queue) {
  if (*task.status) return;
  const int64_t touched = task.rows ? checked_count(task) : task.table_rows;
  const int64_t size = task.table_rows * task.width;
  if (maths->sweep_due(task)) {
    in_pieces(queue, size, kGrain,
              [&](int64_t, int64_t begin, int64_t end) { maths->sweep(task, begin, end); });
  }
  const bool by_row = task.rows || task.rowwise;
  const int64_t total = by_row ? touched : size;
  in_pieces(queue, total, by_row ? rows_in_a_piece(task.width) : kGrain,
            [&](int64_t, int64_t begin, int64_t end) { maths->update(task, begin, end); });
}

void copy(void* target, const void* source, size_t bytes, const Queue&) {
  memcpy(target, source, bytes);
}

}  // namespace backend
}  // namespace ort_optim
