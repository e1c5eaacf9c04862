// The loops of a matrix product. Only maths.cpp includes this.
#pragma once

#include "../team.h"
#include "loops.h"

namespace ort_optim::cpu {
namespace {

// A tile of the result is held in registers: `kTileRows` rows of `kTilePacks` vectors.
constexpr int kTileRows = 6, kTilePacks = kLanes == 16 ? 4 : 2, kStrip = kTilePacks * kLanes;
// A block of b is copied, and stays in the L2 cache. Of a transposed a, a band of rows is copied
// too.
constexpr int64_t kBlockDepth = 384, kBlockColumns = kLanes == 16 ? 384 : 192,
                  kBand = 4 * kTileRows;
constexpr int64_t kMatrixScratch = kBlockDepth * (kBlockColumns + kBand);

// Lays out `depth` rows of b as strips of `kStrip` columns, with zeros past the last column.
ORT_OPTIM_INLINE void pack_strips(const Strided& b, int64_t depth, int64_t columns, float* strips) {
  const int64_t whole = columns / kStrip * kStrip;
  if (whole < columns) memset(strips + whole * depth, 0, sizeof(float) * kStrip * depth);
  const auto place = [&](int64_t k, int64_t j) {
    return strips + j / kStrip * kStrip * depth + k * kStrip + j % kStrip;
  };
  if (b.column_step == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      const float* row = b.data + k * b.row_step;
      for (int64_t j = 0; j < whole; j += kStrip) {
        Thread().prefetch(row + 2 * b.row_step + j, kStrip);
        memcpy(place(k, j), row + j, sizeof(float) * kStrip);
      }
      if (whole < columns) memcpy(place(k, whole), row + whole, sizeof(float) * (columns - whole));
    }
    return;
  }
  int64_t j = 0;
  for (; j + 4 <= columns; j += 4) {
    const float* first = b.data + j * b.column_step;
    float* to = place(0, j);
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4) {
      Quad q[4];
      for (int n = 0; n < 4; ++n) memcpy(q + n, first + n * b.column_step + k, sizeof(Quad));
      __builtin_prefetch(first + (4 + k / 4 % 4) * b.column_step + k / 16 * 16);
      const Quad low01{q[0][0], q[1][0], q[0][1], q[1][1]},
          low23{q[2][0], q[3][0], q[2][1], q[3][1]};
      const Quad top01{q[0][2], q[1][2], q[0][3], q[1][3]},
          top23{q[2][2], q[3][2], q[2][3], q[3][3]};
      const Quad turned[] = {{low01[0], low01[1], low23[0], low23[1]},
                             {low01[2], low01[3], low23[2], low23[3]},
                             {top01[0], top01[1], top23[0], top23[1]},
                             {top01[2], top01[3], top23[2], top23[3]}};
      for (int n = 0; n < 4; ++n) memcpy(to + (k + n) * kStrip, turned + n, sizeof(Quad));
    }
    for (; k < depth; ++k) {
      for (int n = 0; n < 4; ++n) to[k * kStrip + n] = first[n * b.column_step + k];
    }
  }
  for (; j < columns; ++j) {
    for (int64_t k = 0; k < depth; ++k) *place(k, j) = b.data[j * b.column_step + k];
  }
}

// c = start + a * strip. Row `i` of a has its values `kStep` apart, from `given[i]` on.
template <int kStep>
__attribute__((noinline)) void multiply_tile(const float* const* given, const float* strip,
                                             int64_t depth, const float* start, int64_t start_step,
                                             float* c, int64_t c_step) {
  Floats sums[kTileRows][kTilePacks] = {};
  const float* rows[kTileRows];
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) {
    rows[i] = given[i];
    Thread().prefetch(c + i * c_step, kStrip);
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, strip += kStrip) {
    Floats b[kTilePacks];
#pragma GCC unroll 4
    for (int j = 0; j < kTilePacks; ++j) b[j] = Wide{j * kLanes}.load(strip);
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kTilePacks; ++j) sums[i][j] += b[j] * rows[i][k * kStep];
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kTilePacks; ++j) {
      const Wide at{j * kLanes};
      at.store(c + i * c_step, start ? at.load(start + i * start_step) + sums[i][j] : sums[i][j]);
    }
  }
}

ORT_OPTIM_LOOP void multiply_matrices(const Matrices& m, float* strips) {
  const int64_t blocks = m.depth ? (m.depth + kBlockDepth - 1) / kBlockDepth : 1;
  const bool gathers = m.a.column_step != 1;
  float* band = strips + kBlockDepth * kBlockColumns;
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = m.depth * block / blocks, depth = m.depth * (block + 1) / blocks - first;
    pack_strips({m.b.data + first * m.b.row_step, m.b.row_step, m.b.column_step}, depth, m.columns,
                strips);
    for (int64_t row = 0; row < m.rows; row += kTileRows) {
      const float* a = m.a.data + row * m.a.row_step + first * m.a.column_step;
      const int64_t height = m.rows - row < kTileRows ? m.rows - row : kTileRows;
      for (int64_t k = 0; gathers && row % kBand == 0 && k < depth; ++k) {
        const float* from = a + k * m.a.column_step;
        Thread().prefetch(from + 12 * m.a.column_step, kBand);
        if (row + kBand <= m.rows) {
          memcpy(band + k * kBand, from, sizeof(float) * kBand);
        } else {
          memcpy(band + k * kBand, from, sizeof(float) * (m.rows - row));
        }
      }
      const float* rows[kTileRows];  // Past the last row, the first again.
      for (int i = 0; i < kTileRows; ++i) {
        const int64_t own = i < height ? i : 0;
        rows[i] = gathers ? band + row % kBand + own : a + own * m.a.row_step;
      }
      const auto tile = gathers ? multiply_tile<kBand> : multiply_tile<1>;
      for (int64_t column = 0; column < m.columns; column += kStrip) {
        float* c = m.c + row * m.c_step + column;
        const float *strip = strips + column * depth, *start = block    ? c
                                                               : m.bias ? m.bias + column
                                                                        : nullptr;
        const int64_t start_step = block ? m.c_step : 0;
        if (height == kTileRows && column + kStrip <= m.columns) {
          tile(rows, strip, depth, start, start_step, c, m.c_step);
          continue;
        }
        float edge[kTileRows * kStrip];
        tile(rows, strip, depth, nullptr, 0, edge, kStrip);
        for (int64_t i = 0; i < height; ++i) {
          Thread().each(m.columns - column < kStrip ? m.columns - column : kStrip, [&](auto at) {
            const auto sum = at.load(edge + i * kStrip);
            at.store(c + i * m.c_step, start ? at.load(start + i * start_step) + sum : sum);
          });
        }
      }
    }
  }
}

}  // namespace
}  // namespace ort_optim::cpu
