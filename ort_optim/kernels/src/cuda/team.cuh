// A group of lanes in one warp as the `Team` of rules/common.h.
#pragma once

#include <initializer_list>
#include <platform.cuh>
#include <type_traits>

#include "../rounding.h"

namespace ort_optim {
namespace {

using cuda::kBlock;
constexpr int kWarp = 32;

// Four values that move in one load or store.
template <class T>
struct alignas(4 * sizeof(T)) Four {
  T v[4];
};
using Floats = Four<float>;

template <class Each>
ORT_OPTIM_INLINE Floats floats(Each each) {
  return {{each(0), each(1), each(2), each(3)}};
}

#define ORT_OPTIM_ARITHMETIC(op)                            \
  ORT_OPTIM_INLINE Floats operator op(Floats a, Floats b) { \
    return floats([&](int i) { return a.v[i] op b.v[i]; }); \
  }                                                         \
  ORT_OPTIM_INLINE Floats operator op(Floats a, float b) {  \
    return floats([&](int i) { return a.v[i] op b; });      \
  }                                                         \
  ORT_OPTIM_INLINE Floats operator op(float a, Floats b) {  \
    return floats([&](int i) { return a op b.v[i]; });      \
  }
ORT_OPTIM_ARITHMETIC(+)
ORT_OPTIM_ARITHMETIC(-)
ORT_OPTIM_ARITHMETIC(*)
ORT_OPTIM_ARITHMETIC(/)
#undef ORT_OPTIM_ARITHMETIC

ORT_OPTIM_INLINE Floats root(Floats x) {
  return floats([&](int i) { return root(x.v[i]); });
}

ORT_OPTIM_INLINE float clamp(float x, float limit) {
  return x > limit ? limit : x < -limit ? -limit : x;
}
ORT_OPTIM_INLINE Floats clamp(Floats x, float limit) {
  return floats([&](int i) { return clamp(x.v[i], limit); });
}

ORT_OPTIM_INLINE float total(float x) { return x; }
ORT_OPTIM_INLINE float total(Floats x) { return (x.v[0] + x.v[1]) + (x.v[2] + x.v[3]); }

// Four columns.
struct Wide {
  int64_t column;

  template <class T>
  ORT_OPTIM_INLINE Floats load(const T* row) const {
    const Four<T> raw = *reinterpret_cast<const Four<T>*>(row + column);
    return floats([&](int i) {
      if constexpr (std::is_same_v<T, Half>) {
        return cuda::half_to_float(raw.v[i].bits);
      } else {
        return Single{i}.load(raw.v);
      }
    });
  }

  template <class T>
  ORT_OPTIM_INLINE void store(T* row, Floats x) const {
    Four<T> raw;
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, Half>) {
        raw.v[i].bits = cuda::float_to_half(x.v[i]);
      } else {
        Single{i}.store(raw.v, x.v[i]);
      }
    }
    *reinterpret_cast<Four<T>*>(row + column) = raw;
  }

  template <class Narrow>
  ORT_OPTIM_INLINE Floats round_at_random(Narrow type, Floats x, uint32_t row_key) const {
    return floats([&](int i) { return Single{column + i}.round_at_random(type, x.v[i], row_key); });
  }
};

ORT_OPTIM_INLINE int64_t thread_number() { return int64_t{blockIdx.x} * kBlock + threadIdx.x; }
ORT_OPTIM_INLINE int64_t thread_count() { return int64_t{gridDim.x} * kBlock; }

// `1 << log_lanes` neighbouring lanes. `At` is Wide only where widths and addresses allow.
template <class At>
class Lanes {
 public:
  static constexpr int kColumns = std::is_same_v<At, Wide> ? 4 : 1;

  ORT_OPTIM_INLINE explicit Lanes(int log_lanes)
      : log_lanes_(log_lanes),
        lane_(threadIdx.x & (size() - 1)),
        mask_(~0u >> (kWarp - size()) << (threadIdx.x % kWarp - lane_)) {}

  // This team's number in the grid, and how many there are.
  ORT_OPTIM_INLINE int64_t number() const { return thread_number() >> log_lanes_; }
  ORT_OPTIM_INLINE int64_t count() const { return thread_count() >> log_lanes_; }

  template <class Body>
  ORT_OPTIM_INLINE void each(int64_t width, Body body) const {
#pragma unroll 1
    for (int64_t column = lane_ * kColumns; column < width; column += size() * kColumns) {
      body(At{column});
    }
  }

  template <class Body>
  ORT_OPTIM_INLINE float sum(int64_t width, Body body) const {
    float result = 0;
    each(width, [&](At at) { result += total(body(at)); });
    for (int step = size() / 2; step; step /= 2) result += __shfl_xor_sync(mask_, result, step);
    return result;
  }

  template <class T>
  ORT_OPTIM_INLINE void write(T* target, T value) const {
    __syncwarp(mask_);
    if (!lane_) *target = value;
  }

  template <class T>
  ORT_OPTIM_INLINE void prefetch(const T* first, int64_t count) const {
    if (lane_ * kColumns < count) cuda::prefetch_line(first + lane_ * kColumns);
  }

 private:
  ORT_OPTIM_INLINE int size() const { return 1 << log_lanes_; }

  int log_lanes_, lane_;
  unsigned mask_;
};

// The host's side of the above.

// A power of two, so that tensors of like sizes can share a launch.
inline int64_t blocks_for(int64_t threads, int64_t most = cuda::kMostBlocks) {
  const int64_t blocks = int64_t{1} << bits_for(threads > 0 ? (threads - 1) / kBlock : 0);
  return blocks < most ? blocks : most;
}

// Calls `visit(Wide or Single, log_lanes)` for rows of `width` in these tensors. In some of them,
// rows are `step` apart.
template <class Visit>
void with_team(int64_t width, std::initializer_list<const void*> tensors, int64_t step,
               Visit visit) {
  bool wide = width % 4 == 0 && step % 4 == 0;
  for (const void* tensor : tensors) wide &= reinterpret_cast<uintptr_t>(tensor) % 16 == 0;
  const int log_lanes = bits_for(width ? (wide ? width / 4 : width) - 1 : 0);
  if (wide) return visit(Wide(), log_lanes < 5 ? log_lanes : 5);
  return visit(Single(), log_lanes < 5 ? log_lanes : 5);
}

}  // namespace
}  // namespace ort_optim
