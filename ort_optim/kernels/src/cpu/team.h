// One CPU thread as the `Team` of rules/common.h, with vectors as wide as this compilation allows.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../rounding.h"

// Inlines the lambdas too, so that a loop's scalars stay in registers.
#define ORT_OPTIM_LOOP __attribute__((flatten, noinline))

namespace ort_optim {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Quad = float __attribute__((vector_size(16)));

ORT_OPTIM_INLINE Floats root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__SSE2__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  return Floats{root(x[0]), root(x[1]), root(x[2]), root(x[3])};
#endif
}

template <class Pack>
ORT_OPTIM_INLINE Pack clamp(Pack x, float limit) {
  x = x > limit ? Pack{} + limit : x;
  return x < -limit ? Pack{} - limit : x;
}

ORT_OPTIM_INLINE float total(Floats x) {
  Quad quads[kLanes / 4];
  memcpy(quads, &x, sizeof x);
  for (int half = kLanes / 8; half; half /= 2) {
    for (int i = 0; i < half; ++i) quads[i] += quads[i + half];
  }
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

template <class Narrow>
ORT_OPTIM_INLINE Floats from_shorts(Narrow type, Shorts bits) {
  if constexpr (std::is_same_v<Narrow, Half>) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xFFFF, bit_cast<__m256i>(bits));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(bit_cast<__m128i>(bits));
#elif defined(__aarch64__)
    return vcvt_f32_f16(bit_cast<float16x4_t>(bits));
#endif
  }
  return widen<Floats>(type, __builtin_convertvector(bits, Words));
}

template <class Narrow>
ORT_OPTIM_INLINE Shorts to_shorts(Narrow type, Floats x) {
  if constexpr (std::is_same_v<Narrow, Half>) {
#if defined(__AVX512F__)
    return bit_cast<Shorts>(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return bit_cast<Shorts>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    return bit_cast<Shorts>(vcvt_f16_f32(x));
#endif
  }
  return __builtin_convertvector(narrow<Words>(type, x), Shorts);
}

// `kLanes` columns.
struct Wide {
  int64_t column;

  template <class T>
  ORT_OPTIM_INLINE Floats load(const T* row) const {
    std::conditional_t<sizeof(T) == 4, Floats, Shorts> raw;
    memcpy(&raw, row + column, sizeof raw);
    if constexpr (sizeof(T) == 4) {
      return raw;
    } else {
      return from_shorts(T{}, raw);
    }
  }

  template <class T>
  ORT_OPTIM_INLINE void store(T* row, Floats x) const {
    if constexpr (sizeof(T) == 4) {
      memcpy(row + column, &x, sizeof x);
    } else {
      const Shorts bits = to_shorts(T{}, x);
      memcpy(row + column, &bits, sizeof bits);
    }
  }

  template <class Narrow>
  ORT_OPTIM_INLINE Floats round_at_random(Narrow type, Floats x, uint32_t row_key) const {
    Words lane;
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    return ort_optim::round_at_random(type, x, mix(lane + (row_key + uint32_t(column))));
  }
};

struct Thread {
  template <class Body>
  ORT_OPTIM_INLINE void each(int64_t width, Body body) const {
    int64_t column = 0;
    for (; column + kLanes <= width; column += kLanes) body(Wide{column});
    for (; column < width; ++column) body(Single{column});
  }

  template <class Body>
  ORT_OPTIM_INLINE float sum(int64_t width, Body body) const {
    Floats even{}, odd{};
    int64_t column = 0;
    for (; column + 2 * kLanes <= width; column += 2 * kLanes) {
      even += body(Wide{column});
      odd += body(Wide{column + kLanes});
    }
    if (column + kLanes <= width) {
      even += body(Wide{column});
      column += kLanes;
    }
    float result = column ? total(even + odd) : 0;
    for (; column < width; ++column) result += body(Single{column});
    return result;
  }

  // A NaN is passed over.
  template <class Body>
  ORT_OPTIM_INLINE float largest(int64_t width, Body body) const {
    Floats most = Floats{} - INFINITY;
    int64_t column = 0;
    for (; column + kLanes <= width; column += kLanes) {
      const Floats x = body(Wide{column});
      most = x > most ? x : most;
    }
    Quad quads[kLanes / 4];
    memcpy(quads, &most, sizeof most);
    for (const Quad& quad : quads) quads[0] = quad > quads[0] ? quad : quads[0];
    float result = quads[0][0];
    for (int i = 1; i < 4; ++i) result = quads[0][i] > result ? quads[0][i] : result;
    for (; column < width; ++column) {
      const float x = body(Single{column});
      result = x > result ? x : result;
    }
    return result;
  }

  template <class T>
  ORT_OPTIM_INLINE void write(T* target, T value) const {
    *target = value;
  }

  // Past a row's first kilobyte the hardware's own prefetcher has caught on.
  template <class T>
  ORT_OPTIM_INLINE void prefetch(const T* first, int64_t count) const {
    const char* bytes = reinterpret_cast<const char*>(first);
    const int64_t last = (count * sizeof(T) < 1024 ? count * sizeof(T) : 1024) - 1;
#pragma GCC unroll 4
    for (int64_t offset = 0; offset + int64_t{sizeof(T)} <= last; offset += 64) {
      __builtin_prefetch(bytes + offset);
    }
    __builtin_prefetch(bytes + last);
  }
};

}  // namespace
}  // namespace ort_optim
