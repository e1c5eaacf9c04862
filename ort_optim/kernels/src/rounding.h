// Rounding float32 to 16 bits. The random draws are those of graph/rounding.py.
//
// `F` and `U` are float and uint32_t, or vectors of them. Everything here has internal linkage,
// since it is compiled once for each instruction set.
#pragma once

#include <cmath>
#include <cstring>

#include "tasks.h"

namespace ort_optim {
namespace {

template <class To, class From>
ORT_OPTIM_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Only products, sums and shifts, which standard operators can do too. The square is what makes
// successive draws independent. Use the high bits.
template <class U>
ORT_OPTIM_INLINE U mix(U x) {
  x *= 0x2C1B3C6Du;
  return (x + (x >> 16) * (x >> 16)) * 0x297A2D39u;
}

// The key of one write (`stream`) of one parameter in one step. An element's draw is the mix of
// the key plus its position.
ORT_OPTIM_INLINE uint32_t random_key(const UpdateTask& task, uint32_t stream) {
  const uint32_t parameter = mix(mix(static_cast<uint32_t>(*task.seed)) + task.options.salt);
  return mix(mix(parameter + static_cast<uint32_t>(*task.step)) + stream);
}

// Add random bits below the last place kept, then cut them off. Past `largest` it saturates.
template <int kSpareBits, class F, class U>
ORT_OPTIM_INLINE F round_at_random(F x, U draw, float largest, float smallest_normal) {
  const U sign = bit_cast<U>(x) & 0x80000000u;
  const F size = bit_cast<F>(bit_cast<U>(x) ^ sign);
  // Subnormal results are spaced like the lowest binade, so they are rounded there.
  const F lift = size < smallest_normal ? F{} + smallest_normal : F{};
  const U moved = bit_cast<U>(size + lift) + (draw >> (32 - kSpareBits));
  const F rounded = bit_cast<F>(moved & (~0u << kSpareBits)) - lift;
  const F saturated = size > largest ? F{} + largest : size;
  return bit_cast<F>(bit_cast<U>(size < largest ? rounded : saturated) | sign);
}

template <class F, class U>
ORT_OPTIM_INLINE F round_at_random(Half, F x, U draw) {
  return round_at_random<13>(x, draw, 65504.0f, 0x1p-14f);
}

template <class F, class U>
ORT_OPTIM_INLINE F round_at_random(BFloat, F x, U draw) {
  return round_at_random<16>(x, draw, 0x1.fep127f, 0.0f);
}

// Conversions in integer arithmetic, for where there is no instruction. Ties go to even.

template <class F, class U>
ORT_OPTIM_INLINE F widen(BFloat, U bits) {
  return bit_cast<F>(bits << 16);
}

template <class U, class F>
ORT_OPTIM_INLINE U narrow(BFloat, F x) {
  const U bits = bit_cast<U>(x);
  return x == x ? (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16 : U{} + 0x7FC0u;
}

template <class F, class U>
ORT_OPTIM_INLINE F widen(Half, U bits) {
  const U size = (bits & 0x7FFFu) << 13;
  const U subnormal = bit_cast<U>(bit_cast<F>(size + (113u << 23)) - 0x1p-14f);
  const U normal = size < (31u << 23) ? size + (112u << 23) : size | (255u << 23);
  return bit_cast<F>((size < (1u << 23) ? subnormal : normal) | (bits & 0x8000u) << 16);
}

template <class U, class F>
ORT_OPTIM_INLINE U narrow(Half, F x) {
  const U size = bit_cast<U>(x) & 0x7FFFFFFFu;
  // Adding 0.5 leaves the last place of a subnormal half in the last place of the sum.
  const U subnormal = bit_cast<U>(bit_cast<F>(size) + 0.5f) - (126u << 23);
  const U normal = (size - (112u << 23) + 0xFFFu + ((size >> 13) & 1u)) >> 13;
  const U special = size > (255u << 23) ? U{} + 0x7E00u : U{} + 0x7C00u;
  const U finite = size < (113u << 23) ? subnormal : normal;
  return (size < (143u << 23) ? finite : special) | (bit_cast<U>(x) >> 16 & 0x8000u);
}

ORT_OPTIM_INLINE float root(float x) { return sqrtf(x); }

// The `at` of rules/common.h for one column, on any device.
struct Single {
  int64_t column;

  ORT_OPTIM_INLINE float load(const float* row) const { return row[column]; }
  ORT_OPTIM_INLINE void store(float* row, float x) const { row[column] = x; }

  template <class Narrow>
  ORT_OPTIM_INLINE float load(const Narrow* row) const {
    return widen<float>(Narrow{}, uint32_t{row[column].bits});
  }

  template <class Narrow>
  ORT_OPTIM_INLINE void store(Narrow* row, float x) const {
    row[column].bits = static_cast<uint16_t>(narrow<uint32_t>(Narrow{}, x));
  }

  template <class Narrow>
  ORT_OPTIM_INLINE float round_at_random(Narrow type, float x, uint32_t row_key) const {
    return ort_optim::round_at_random(type, x, mix(row_key + static_cast<uint32_t>(column)));
  }
};

}  // namespace
}  // namespace ort_optim
