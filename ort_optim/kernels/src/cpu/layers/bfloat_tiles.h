// Tiles of bfloat16 products with float32 sums, on whichever instructions the processor has.
//
// Each 32-bit word of a and of b holds two terms, so a tile has half the depth. That is a multiple
// of 16 words.
#pragma once

#include <cstdlib>

#include "tile.h"

#if defined(__clang__) ? __clang_major__ >= 16 : __GNUC__ >= 11
#if defined(__AVX512F__)
#define ORT_OPTIM_X86_BFLOAT
#include <cpuid.h>
#elif defined(__aarch64__)
#define ORT_OPTIM_ARM_BFLOAT
#endif
#endif

#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace ort_optim::cpu {
namespace {

// Rounds `size` floats, and puts each of the first half into one word with its like in the second.
ORT_OPTIM_INLINE void pair_up(const float* from, int64_t size, float* to) {
  for (Wide at{0}; at.column < size / 2; at.column += kLanes) {
    const auto rounded = [&](const float* half) { return narrow<Words>(BFloat(), at.load(half)); };
    at.store(to, bit_cast<Floats>(rounded(from) | rounded(from + size / 2) << 16));
  }
}

struct BFloatTiles {
  const char* name;
  bool (*is_available)();
  int64_t rows;
  void (*multiply)(const Tile&);
  void (*begin)() = [] {};  // Around a thread's tiles.
  void (*end)() = [] {};
};

// The same results from ordinary instructions, and more slowly than in float32.
struct AddWidenedPairs {
  static Floats to(Floats sum, float a, Floats b) {
    const auto low = [](auto x, auto bits) { return bit_cast<decltype(x)>(bits << 16); };
    const auto high = [](auto x, auto bits) { return bit_cast<decltype(x)>(bits & 0xFFFF0000u); };
    const auto left = bit_cast<uint32_t>(a);
    const auto right = bit_cast<Words>(b);
    return sum + high(b, right) * high(a, left) + low(b, right) * low(a, left);
  }
};

#ifdef ORT_OPTIM_X86_BFLOAT

struct AddPairs {
  __attribute__((target("avx512bf16"))) static Floats to(Floats sum, float a, Floats b) {
    const Words pairs = Words{} + bit_cast<uint32_t>(a);
    return _mm512_dpbf16_ps(sum, (__m512bh)pairs, (__m512bh)b);
  }
};

__attribute__((target("avx512bf16"))) ORT_OPTIM_LOOP void multiply_pairs(const Tile& t) {
  add_up_packs<Packed<1>, AddPairs>(t);
}

bool has_pairs() {
  unsigned eax = 0, other;
  return __get_cpuid_count(7, 1, &eax, &other, &other, &other) && eax >> 5 & 1;
}

__attribute__((target("xsave"))) bool has_amx() {
  constexpr unsigned kTilesAndBFloat = 5 << 22, kTileState = 3 << 17;
  unsigned edx = 0, other;
  __get_cpuid_count(7, 0, &other, &other, &other, &edx);
  if ((edx & kTilesAndBFloat) != kTilesAndBFloat) return false;
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData)) return false;
#endif
  return (_xgetbv(0) & kTileState) == kTileState;
}

// All eight registers have 16 rows of 64 bytes.
__attribute__((target("amx-tile"))) void begin_amx() {
  alignas(64) static const struct {
    uint8_t palette[16] = {1};
    uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } shapes;
  _tile_loadconfig(&shapes);
}

__attribute__((target("amx-tile"))) void end_amx() { _tile_release(); }

// 32 rows, which lie evenly apart, by 32 columns at a time.
__attribute__((target("amx-tile,amx-bf16"))) void multiply_on_amx(const Tile& t) {
  const int64_t a_bytes = 4 * (t.rows[1] - t.rows[0]), b_bytes = 4 * kStrip, c_bytes = 4 * 32;
  alignas(64) float sums[32][32];
  for (int64_t pack = 0; pack < t.packs; pack += 2) {
    asm volatile("" : : "r"(sums) : "memory");  // GCC does not know what these read and write.
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t k = 0; k < t.depth; k += 16) {
      const float* b = t.b + k * kStrip + pack * kLanes;
      _tile_loadd(4, t.rows[0] + k, a_bytes);
      _tile_loadd(6, b, b_bytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, b + 16, b_bytes);
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(5, t.rows[16] + k, a_bytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, &sums[0][0], c_bytes);
    _tile_stored(1, &sums[0][16], c_bytes);
    _tile_stored(2, &sums[16][0], c_bytes);
    _tile_stored(3, &sums[16][16], c_bytes);
    asm volatile("" : : "r"(sums) : "memory");
    for (int64_t i = 0; i < t.height; ++i) {
      t.finish(i, pack, Wide{0}.load(sums[i]));
      if (pack + 1 < t.packs) t.finish(i, pack + 1, Wide{16}.load(sums[i]));
    }
  }
}

#elif defined(ORT_OPTIM_ARM_BFLOAT)

// One instruction gives two rows by two columns, from two words of each.
#ifdef __clang__
__attribute__((target("bf16")))
#else
__attribute__((target("arch=armv8.2-a+bf16")))
#endif
void multiply_squares(const Tile& t) {
  float32x4_t sums[4][4] = {};
  for (int64_t k = 0; k < t.depth; k += 2) {
    float32x4_t b[4];
#pragma GCC unroll 2
    for (int j = 0; j < 2; ++j) {
      const float* at = t.b + k * kStrip + 4 * j;
      b[2 * j] = vzip1q_f32(vld1q_f32(at), vld1q_f32(at + kStrip));
      b[2 * j + 1] = vzip2q_f32(vld1q_f32(at), vld1q_f32(at + kStrip));
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const auto a = vcombine_f32(vld1_f32(t.rows[2 * i] + k), vld1_f32(t.rows[2 * i + 1] + k));
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        sums[i][j] = vbfmmlaq_f32(sums[i][j], (bfloat16x8_t)a, (bfloat16x8_t)b[j]);
      }
    }
  }
  float squares[4][4][4];
  memcpy(squares, sums, sizeof sums);
  for (int64_t i = 0; i < t.height; ++i) {
    for (int64_t j = 0; j < t.packs; ++j) {
      const float* at = squares[i / 2][2 * j] + i % 2 * 2;
      const float* next = squares[i / 2][2 * j + 1] + i % 2 * 2;
      t.finish(i, j, Floats{at[0], at[1], next[0], next[1]});
    }
  }
}

bool has_squares() {
#if defined(__linux__)
  return getauxval(AT_HWCAP2) >> 14 & 1;
#elif defined(__APPLE__)
  int flag = 0;
  size_t size = sizeof flag;
  return !sysctlbyname("hw.optional.arm.FEAT_BF16", &flag, &size, nullptr, 0) && flag;
#else
  return false;
#endif
}

#endif

// The fastest that this processor runs, or those that ORT_OPTIM_BFLOAT16 names. It may be null.
const BFloatTiles* bfloat_tiles() {
  static const BFloatTiles all[] = {
#ifdef ORT_OPTIM_X86_BFLOAT
      {"amx", has_amx, 32, multiply_on_amx, begin_amx, end_amx},
      {"avx512", has_pairs, kTileRows, multiply_pairs},
#elif defined(ORT_OPTIM_ARM_BFLOAT)
      {"bfmmla", has_squares, 8, multiply_squares},
#endif
      {"emulated", nullptr, kTileRows, multiply_tile<Packed<1>, AddWidenedPairs>}};
  static const BFloatTiles* const chosen = []() -> const BFloatTiles* {
    const char* wanted = getenv("ORT_OPTIM_BFLOAT16");
    for (const BFloatTiles& tiles : all) {
      const bool is_named = wanted && !strcmp(wanted, tiles.name);
      if (!is_named && wanted && *wanted) continue;
      if (tiles.is_available ? tiles.is_available() : is_named) return &tiles;
    }
    return nullptr;
  }();
  return chosen;
}

bool has_bfloat() { return bfloat_tiles(); }

}  // namespace
}  // namespace ort_optim::cpu
