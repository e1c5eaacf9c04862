// The innermost loop of every product: linear layers, convolutions and attention.
#pragma once

#include "../team.h"
#include "loops.h"

namespace ort_optim::cpu {
namespace {

// A tile of the result is held in registers: `kTileRows` rows of up to `kTilePacks` vectors.
constexpr int kTileRows = 6, kTilePacks = kLanes == 16 ? 4 : 2, kStrip = kTilePacks * kLanes;

constexpr int64_t whole_vectors(int64_t size) { return (size + kLanes - 1) / kLanes * kLanes; }

// c = start + a * b, for `height` rows and `packs` vectors of columns. `start` may be null.
struct Tile {
  const float* rows[32];  // Of a. Past `height`, any row that can be read.
  const float *b, *start;
  float* c;
  int64_t depth, height, packs, start_step, c_step;
  int64_t a_step, b_step;  // For `Apart`.
  const int64_t* along;    // For `Listed`.

  ORT_OPTIM_INLINE void finish(int64_t i, int64_t pack, Floats sum) const {
    const Wide at{pack * kLanes};
    at.store(c + i * c_step, start ? at.load(start + i * start_step) + sum : sum);
  }
};

// Where term `k` of the sums lies: in a row of a, and in b.
template <int kStep>
struct Packed {
  explicit Packed(const Tile&) {}
  int64_t a(int64_t k) const { return k * kStep; }
  int64_t b(int64_t k) const { return k * kStrip; }
};

struct Listed {
  const int64_t* along;
  explicit Listed(const Tile& t) : along(t.along) {}
  int64_t a(int64_t k) const { return along[k]; }
  int64_t b(int64_t k) const { return k * kStrip; }
};

struct Apart {
  int64_t a_step, b_step;
  explicit Apart(const Tile& t) : a_step(t.a_step), b_step(t.b_step) {}
  int64_t a(int64_t k) const { return k * a_step; }
  int64_t b(int64_t k) const { return k * b_step; }
};

struct AddProduct {
  static Floats to(Floats sum, float a, Floats b) { return sum + b * a; }
};

template <int kPacks, class Places, class Add>
ORT_OPTIM_INLINE void add_up_tile(const Tile& t) {
  const Places places(t);
  Floats sums[kTileRows][kPacks] = {};
  const float *rows[kTileRows], *const strip = t.b;
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) rows[i] = t.rows[i];
#pragma GCC unroll 4
  for (int64_t k = 0, depth = t.depth; k < depth; ++k) {
    const int64_t at = places.a(k);
    Floats b[kPacks];
#pragma GCC unroll 4
    for (int j = 0; j < kPacks; ++j) b[j] = Wide{j * kLanes}.load(strip + places.b(k));
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kPacks; ++j) sums[i][j] = Add::to(sums[i][j], rows[i][at], b[j]);
    }
  }
  const Tile ends{{}, nullptr, t.start, t.c, 0, t.height, 0, t.start_step, t.c_step, 0, 0, nullptr};
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) {
    if (i >= ends.height) break;
#pragma GCC unroll 4
    for (int j = 0; j < kPacks; ++j) ends.finish(i, j, sums[i][j]);
  }
}

template <class Places, class Add = AddProduct, int kPacks = kTilePacks>
ORT_OPTIM_INLINE void add_up_packs(const Tile& t) {
  if constexpr (kPacks > 1) {
    if (t.packs < kPacks) return add_up_packs<Places, Add, kPacks - 1>(t);
  }
  add_up_tile<kPacks, Places, Add>(t);
}

template <class Places, class Add = AddProduct>
ORT_OPTIM_LOOP void multiply_tile(const Tile& t) {
  add_up_packs<Places, Add>(t);
}

}  // namespace
}  // namespace ort_optim::cpu
