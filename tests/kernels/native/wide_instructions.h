// The instructions of AVX-512 and AMX that the kernels use, after the pseudocode in Intel's manual.
// Included first, it lets a processor without them run the source that is meant for those with.
#pragma once

#include <cpuid.h>
#include <immintrin.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>  // Before its `target` becomes a macro.

namespace plain {

using Floats = float __attribute__((vector_size(64)));

inline float widened(const void* pairs, int index) {
  uint32_t bits = 0;
  memcpy(reinterpret_cast<char*>(&bits) + 2, static_cast<const char*>(pairs) + 2 * index, 2);
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

inline Floats dpbf16(Floats sums, __m512bh a, __m512bh b) {
  for (int i = 0; i < 16; ++i) {
    for (int n : {2 * i + 1, 2 * i}) sums[i] += widened(&a, n) * widened(&b, n);
  }
  return sums;
}

struct Register {
  int rows, bytes;
  float data[16][16];
};
inline thread_local Register tiles[8];

inline void configure(const void* given) {
  const auto* bytes = static_cast<const uint8_t*>(given);
  assert(bytes[0] == 1);
  for (int i = 1; i < 64; ++i) assert(!bytes[i] || (i >= 16 && i < 32) || (i >= 48 && i < 56));
  for (int i = 0; i < 8; ++i) {
    tiles[i] = {bytes[48 + i], bytes[16 + 2 * i] + 256 * bytes[17 + 2 * i], {}};
    assert(tiles[i].rows <= 16 && tiles[i].bytes <= 64);
  }
}

inline Register& tile(int number) {
  assert(tiles[number].rows);
  return tiles[number];
}

inline void load(Register& t, const void* from, int64_t step) {
  for (int i = 0; i < t.rows; ++i) memcpy(t.data[i], (const char*)from + i * step, t.bytes);
}

inline void store(const Register& t, void* to, int64_t step) {
  for (int i = 0; i < t.rows; ++i) memcpy((char*)to + i * step, t.data[i], t.bytes);
}

inline void multiply(Register& c, const Register& a, const Register& b) {
  assert(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows);
  for (int m = 0; m < c.rows; ++m) {
    for (int k = 0; k < a.bytes / 2; ++k) {
      for (int n = 0; n < c.bytes / 4; ++n) {
        c.data[m][n] += widened(a.data[m], k) * widened(b.data[k / 2], 2 * n + k % 2);
      }
    }
  }
}

template <class Result, class Half, class Given, class Convert>
Result by_halves(Given given, Convert convert) {
  Half halves[2];
  memcpy(halves, &given, sizeof given);
  const decltype(convert(halves[0])) results[] = {convert(halves[0]), convert(halves[1])};
  Result result;
  memcpy(&result, results, sizeof result);
  return result;
}

}  // namespace plain

#define __AVX512F__ 1
#define target(features) unused
#define __get_cpuid_count(leaf, part, eax, ebx, ecx, edx) (*(edx) = *(eax) = ~0u)
#define syscall(...) 0
#define _xgetbv(number) ~0ull

#define _mm512_maskz_sqrt_ps(all, x) \
  plain::by_halves<plain::Floats, __m256>(x, [](__m256 h) { return _mm256_sqrt_ps(h); })
#define _mm512_maskz_cvtph_ps(all, x) \
  plain::by_halves<plain::Floats, __m128i>(x, [](__m128i h) { return _mm256_cvtph_ps(h); })
#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_cvtps_ph(all, x, mode) \
  (plain::by_halves<__m256i, __m256>(x, [](__m256 h) { return _mm256_cvtps_ph(h, mode); }))
#define _mm512_dpbf16_ps plain::dpbf16

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadconfig plain::configure
#define _tile_release() memset(plain::tiles, 0, sizeof plain::tiles)
#define _tile_zero(t) memset(plain::tile(t).data, 0, 1024)
#define _tile_loadd(t, from, step) plain::load(plain::tile(t), from, step)
#define _tile_stored(t, to, step) plain::store(plain::tile(t), to, step)
#define _tile_dpbf16ps(c, a, b) plain::multiply(plain::tile(c), plain::tile(a), plain::tile(b))
