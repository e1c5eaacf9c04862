// The product of linear layers and convolutions, a block at a time. Only maths.cpp includes this.
#pragma once

#include "element_loops.h"
#include "packing.h"

namespace ort_optim::cpu {
namespace {

constexpr int64_t kStripsFloats = (kBlockDepth + kDepthUnit) * kBlockColumns;
constexpr int64_t kMatrixScratch = kStripsFloats + (kBlockDepth + kDepthUnit) * 32;

// Adds to each of `count` sums, or for the first block writes there, its terms `step` apart.
ORT_OPTIM_INLINE void add_terms(const float* terms, int64_t step, Block block, int64_t count,
                                float* sums) {
  Thread().each(count, [&](auto at) {
    decltype(at.load(sums)) parts[4] = {};
    int64_t k = 0;
    for (; k + 4 <= block.depth; k += 4) {
      for (int n = 0; n < 4; ++n) parts[n] += at.load(terms + (k + n) * step);
    }
    for (; k < block.depth; ++k) parts[0] += at.load(terms + k * step);
    const auto sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    at.store(sums, block.first ? at.load(sums) + sum : sum);
  });
}

// The tiles of some rows, from left to right. `t` has those rows of a.
ORT_OPTIM_INLINE void multiply_rows(const Matrices& m, Block block, int64_t row,
                                    const float* strips, void (*multiply)(const Tile&), Tile& t) {
  float* const c = m.c + row * m.c_step;
  const int64_t start_step = block.first ? m.c_step : m.start.row_step;
  const float* start = block.first ? c : m.start.data ? m.start.data + row * start_step : nullptr;
  for (int64_t column = 0; column < m.columns; column += kStrip) {
    const int64_t width = m.columns - column < kStrip ? m.columns - column : kStrip;
    t.b = strips + column * block.room, t.packs = whole_vectors(width) / kLanes;
    t.start = start ? start + column : nullptr, t.start_step = start_step;
    t.c = c + column, t.c_step = m.c_step;
    for (int64_t i = 0; !m.listed && i < t.height; ++i) {
      Thread().prefetch(t.c + i * m.c_step, kStrip);
      if (start_step && start && start != c) Thread().prefetch(t.start + i * start_step, kStrip);
    }
    if (width % kLanes == 0) {
      multiply(t);
      continue;
    }
    float edge[32 * kStrip];
    t.start = nullptr, t.c = edge, t.c_step = kStrip;
    multiply(t);
    for (int64_t i = 0; i < t.height; ++i) {
      Thread().each(width, [&](auto at) {
        const auto sum = at.load(edge + i * kStrip);
        at.store(c + i * m.c_step + column,
                 start ? at.load(start + i * start_step + column) + sum : sum);
      });
    }
  }
}

// What follows the product, while those rows of it are still in the first-level cache.
ORT_OPTIM_INLINE float finish_rows(const Matrices& m, int64_t first, int64_t last) {
  float squares = 0;
  for (int64_t row = first; row < last; ++row) {
    const float* c = m.c + row * m.c_step;
    if (m.then.result) activate(m.then, row * m.c_step, row * m.c_step + m.columns);
    if (m.measured) {
      squares += Thread().sum(m.columns, [&](auto at) { return at.load(c) * at.load(c); });
    }
  }
  return squares;
}

ORT_OPTIM_LOOP float multiply_matrices(const Matrices& m, float* strips) {
  const int64_t blocks = m.depth ? (m.depth + kBlockDepth - 1) / kBlockDepth : 1;
  const auto start_of = [&](int64_t block) {
    return block == blocks ? m.depth : m.depth * block / blocks / kDepthUnit * kDepthUnit;
  };
  const BFloatTiles* const pairs = m.in_bfloat ? bfloat_tiles() : nullptr;
  const bool turned = !m.listed && m.a.column_step != 1;
  const int64_t tile_rows = pairs ? pairs->rows : kTileRows;
  const auto multiply = pairs      ? pairs->multiply
                        : m.listed ? multiply_tile<Listed>
                        : turned   ? multiply_tile<Packed<kBand>>
                                   : multiply_tile<Packed<1>>;
  float *const band = strips + kStripsFloats, squares = 0;
  if (pairs) pairs->begin();
  for (int64_t number = 0; number < blocks; ++number) {
    const int64_t first = start_of(number), depth = start_of(number + 1) - first;
    const Block block{first, depth, (depth + kDepthUnit - 1) / kDepthUnit * kDepthUnit};
    pack_strips(m, block, strips);
    for (int64_t j = 0; m.b_sums && j < m.columns; j += kStrip) {
      const int64_t width = m.columns - j < kStrip ? m.columns - j : kStrip;
      add_terms(strips + j * block.room, kStrip, block, width, m.b_sums + j);
    }
    if (pairs) pair_strips(m.columns, block, strips);
    Tile t{};
    t.depth = pairs ? block.room / 2 : depth;
    t.along = m.listed ? m.listed->k.first + first : nullptr;
    for (int64_t row = 0; row < m.rows; row += tile_rows) {
      const int64_t left = m.rows - row;
      t.height = left < tile_rows ? left : tile_rows;
      if (pairs) {
        pair_band(m, block, row, t.height, band);
      } else if (turned && row % kBand == 0) {
        pack_band(m, block, row, band);
      }
      if (const int64_t span = kBand % tile_rows ? tile_rows : kBand; m.a_sums && row % span == 0) {
        add_terms(row_of(m, block, row), m.a.column_step, block, left < span ? left : span,
                  m.a_sums + row);
      }
      for (int64_t i = 0; i < tile_rows; ++i) {
        const int64_t own = i < t.height ? i : 0;
        t.rows[i] = pairs    ? band + i * block.room
                    : turned ? band + row % kBand + own
                             : row_of(m, block, row + own);
      }
      multiply_rows(m, block, row, strips, multiply, t);
      if (number + 1 == blocks) squares += finish_rows(m, row, row + t.height);
    }
  }
  if (pairs) pairs->end();
  return squares;
}

// The result is summed in scratch, and then moved to its places.
ORT_OPTIM_LOOP void multiply_listed(const Product& p, float* scratch) {
  Matrices m{};
  m.listed = &p, m.in_bfloat = p.in_bfloat;
  m.c = scratch + kMatrixScratch, m.c_step = whole_vectors(p.j.size);
  m.rows = p.i.size, m.columns = p.j.size, m.depth = p.k.size;
  multiply_matrices(m, scratch);
  const float* const sums = m.c;
  const int64_t step = m.c_step, rows = p.i.size, *const places = p.i.second;
  for (int64_t column = 0; column < p.j.size; column += kStrip) {
    const int64_t end = column + kStrip < p.j.size ? column + kStrip : p.j.size;
    if (end - column == kStrip && is_run(p.j.second + column, kStrip)) {
      for (int64_t i = 0; i < rows; ++i) {
        float* target = p.c + places[i] + p.j.second[column];
        __builtin_prefetch(target + 2 * kStrip, 1);
        memcpy(target, sums + i * step + column, sizeof(float) * kStrip);
      }
      continue;
    }
    for (int64_t row = 0; row < rows; row += 128) {
      const int64_t last = row + 128 < rows ? row + 128 : rows;
      for (int64_t j = column; j < end; ++j) {
        float* target = p.c + p.j.second[j];
#pragma GCC unroll 4
        for (int64_t i = row; i < last; ++i) target[places[i]] = sums[i * step + j];
      }
    }
  }
}

}  // namespace
}  // namespace ort_optim::cpu
