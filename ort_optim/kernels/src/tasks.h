// The work of each operator as plain pointers and sizes, and the backend that does it.
// Every pointer to tensor data, scalars too, is in the backend's own memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define ORT_OPTIM_INLINE __device__ __forceinline__
#else
#define ORT_OPTIM_INLINE inline __attribute__((always_inline))
#endif

namespace ort_optim {

// ONNX's element type codes.
enum class Type : int { kFloat = 1, kByte = 2, kInt64 = 7, kHalf = 10, kBFloat = 16 };

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

// A report on one or more gradients: `report[0]` is a status, and `report[1]` a sum of squares.
struct Reporting {
  bool finite;              // Check for NaN, infinity and overflow.
  bool norm;                // Sum the squares.
  int64_t parameter;        // This gradient's number in a status.
  bool continues;           // The report already covers earlier gradients.
  const float* loss_scale;  // Divide by this first.
  float* report;
};

struct CheckTask {
  Reporting reporting;
  const float* values;
  int64_t size;
};

enum class Gradient { kSparse, kPooled, kRows };

struct CoalesceTask {
  Reporting reporting;
  Gradient gradient;
  bool mean;
  bool padded;
  int64_t padding_idx;
  int64_t table_rows, width, entries, bags;
  const float* values;
  int64_t values_step;  // From one row to the next: `width`, unless they lie in a wider matrix.
  const int64_t* indices;
  const int64_t* offsets;      // Null unless pooled.
  const float* index_weights;  // May be null.
  // The results: `*count` ascending rows, and the sum of each one's values.
  float* summed;
  int64_t* rows;
  int64_t* count;
};

// A group's rate and momentum, or a report's two numbers.
struct Pair {
  const float* first;
  const float* second;
};

struct GateTask {
  bool finite;
  float clip_norm;  // 0 for none.
  const int64_t* step;
  const float* loss_scale;
  const Pair* pairs;  // On the host: one for each group, then one for each report.
  int64_t groups, pair_count;
  int64_t* status;
  float* scale;
};

// One state tensor: shaped like the weights, or with one value a row.
struct Slot {
  const char* name = nullptr;  // Null past a rule's last slot.
  Type type = Type::kFloat;
  bool per_row = false;
};

constexpr int kMostSlots = 4;
using Slots = std::array<Slot, kMostSlots>;

// The options that every rule has.
struct Options {
  bool stochastic, scaled, overridden;
  float clip_value;
  uint32_t salt;
};

struct UpdateTask {
  int rule;  // Its place in rules/all.h.
  bool rowwise;
  Options options;
  uint64_t rule_options[8];  // The bytes of the rule's own struct.
  const int64_t* status;
  const float* learning_rate;
  const float* momentum;
  const int64_t* step;
  const float* scale;
  const int64_t* seed;
  int64_t table_rows, width;
  Type weight_type;
  void* weights;
  void* state[kMostSlots];
  bool per_row[kMostSlots];
  const float* grad;
  const int64_t* rows;  // Null for a dense gradient; else `*count` of `capacity` are in use.
  const int64_t* count;
  int64_t capacity;
  const float* overrides;  // Null, or this step's weight decay and the parameter's own step number.

  ORT_OPTIM_INLINE float weight_decay(float fixed) const {
    return overrides ? overrides[0] : fixed;
  }
  ORT_OPTIM_INLINE int64_t own_step() const {
    return overrides ? static_cast<int64_t>(overrides[1]) : *step;
  }
};

// For an index or offset, which its owner may be writing: check what this returns, and use that.
static ORT_OPTIM_INLINE int64_t read_once(const int64_t* place) {
  return *static_cast<const volatile int64_t*>(place);
}

// Sums of a table's rows.
struct Bags {
  const void* table;
  Type type;
  int64_t width, entries;
  const int64_t* indices;  // Null for each row in turn.
  const float* weights;    // May be null.
  const int64_t* starts;   // Of each bag and of one more, unchecked. Null if each has one entry.

  ORT_OPTIM_INLINE int64_t start(int64_t bag) const {
    const int64_t entry = starts ? read_once(starts + bag) : bag;
    return entry < 0 ? 0 : entry < entries ? entry : entries;
  }
};

// The number of bits that hold every value up to `largest`.
inline int bits_for(uint64_t largest) { return largest ? 64 - __builtin_clzll(largest) : 0; }

inline int64_t ceil_div(int64_t total, int64_t part) { return (total + part - 1) / part; }

// Where work runs: on a CUDA stream, or on a pool that calls `body(data, i)` for each i < total.
struct Queue {
  void* stream;
  void (*parallel_for)(void* pool, void (*body)(void*, size_t), size_t total, void* data);
  void* pool;
  int threads;  // If above 0, that many of the library's own threads work in place of the pool.
};

// Hands out aligned pieces of one allocation. With a null base it only measures them.
class Workspace {
 public:
  explicit Workspace(void* base) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <class T>
  T* take(int64_t count) {
    const uintptr_t start = (base_ + used_ + kAlignment - 1) / kAlignment * kAlignment;
    used_ = start - base_ + count * sizeof(T);
    return reinterpret_cast<T*>(start);
  }

  // Enough for the same pieces from a base of any alignment.
  size_t bytes() const { return used_ ? used_ + kAlignment : 0; }

 private:
  static constexpr uintptr_t kAlignment = 256;
  uintptr_t base_, used_ = 0;
};

class Attributes;
struct Operator;

struct NamedOperator {
  const char* name;
  Operator* (*make)(const Attributes&);
};

// Implemented in cpu/ and in cuda/; a library holds one of them. Failures are thrown.
namespace backend {

extern const bool kOnGpu;
const char* variant();
// Those that only this backend has, up to one without a name.
const NamedOperator* own_operators();

size_t workspace_bytes(const CheckTask& task);
size_t workspace_bytes(const CoalesceTask& task);

void run(const CheckTask& task, void* workspace, const Queue& queue);
void run(const CoalesceTask& task, void* workspace, const Queue& queue);
void run(const GateTask& task, const Queue& queue);
void run(const UpdateTask& task, const Queue& queue);
void copy(void* target, const void* source, size_t bytes, const Queue& queue);

}  // namespace backend
}  // namespace ort_optim
