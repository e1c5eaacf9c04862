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
constexpr int64_t kDepthUnit = 16;  // Blocks start at multiples of this, where codes fill a vector.
constexpr int64_t kMatrixScratch = (kBlockDepth + kDepthUnit) * (kBlockColumns + kBand);

// Writes `count` codes, from number `first` on, as floats.
ORT_OPTIM_INLINE void decode(const Stored& s, int64_t first, int64_t count, float* to) {
  using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
  const auto* bytes = static_cast<const uint8_t*>(s.data);
  const float middle = 1 << (s.bits - 1);
  int64_t i = 0;
  if (s.bits == 4 && !s.levels && first % kLanes == 0) {
    Words lane;
    for (int n = 0; n < kLanes; ++n) lane[n] = n;
    for (; i + kLanes <= count; i += kLanes) {
      uint32_t words[2] = {};
      memcpy(words, bytes + (first + i) / 2, kLanes / 2);
      const Words codes = (lane < 8 ? Words{} + words[0] : Words{} + words[1]) >> lane % 8 * 4 & 15;
      const Floats levels = __builtin_convertvector(bit_cast<Integers>(codes), Floats);
      const int64_t block = (first + i) >> s.block_shift;
      Wide{i}.store(to, (levels - (s.zeros ? s.zeros[block] : middle)) * s.scales[block]);
    }
  }
  for (; i < count; ++i) {
    const int64_t bit = (first + i) * s.bits, block = (first + i) >> s.block_shift;
    const int code = bytes[bit >> 3] >> ((bit & 7) ^ (s.levels ? 4 : 0)) & ((1 << s.bits) - 1);
    const float level = s.levels ? s.levels[code] : code - (s.zeros ? s.zeros[block] : middle);
    to[i] = level * s.scales[block];
  }
}

// Those elements as floats: where they lie, or else in `room`.
ORT_OPTIM_INLINE const float* floats_of(const Stored& s, int64_t first, int64_t count,
                                        float* room) {
  const auto widen = [&](const auto* from) {
    Thread().each(count, [&](auto at) { at.store(room, at.load(from + first)); });
  };
  if (s.type == Type::kFloat) return static_cast<const float*>(s.data) + first;
  if (s.type == Type::kHalf) widen(static_cast<const Half*>(s.data));
  if (s.type == Type::kBFloat) widen(static_cast<const BFloat*>(s.data));
  if (s.type == Type::kByte) decode(s, first, count, room);
  return room;
}

// Writes four rows of `depth` values as four columns of a matrix.
ORT_OPTIM_INLINE void turn_four(const float* const* rows, int64_t depth, float* to, int64_t step) {
  int64_t k = 0;
  for (; k + 4 <= depth; k += 4) {
    Quad q[4];
    for (int n = 0; n < 4; ++n) memcpy(q + n, rows[n] + k, sizeof(Quad));
    __builtin_prefetch(rows[k / 4 % 4] + 4 * (rows[1] - rows[0]) + k / 16 * 16);
    const Quad low01{q[0][0], q[1][0], q[0][1], q[1][1]}, low23{q[2][0], q[3][0], q[2][1], q[3][1]};
    const Quad top01{q[0][2], q[1][2], q[0][3], q[1][3]}, top23{q[2][2], q[3][2], q[2][3], q[3][3]};
    const Quad turned[] = {{low01[0], low01[1], low23[0], low23[1]},
                           {low01[2], low01[3], low23[2], low23[3]},
                           {top01[0], top01[1], top23[0], top23[1]},
                           {top01[2], top01[3], top23[2], top23[3]}};
    for (int n = 0; n < 4; ++n) memcpy(to + (k + n) * step, turned + n, sizeof(Quad));
  }
  for (; k < depth; ++k) {
    for (int n = 0; n < 4; ++n) to[k * step + n] = rows[n][k];
  }
}

// Lays out `depth` rows of b as strips of `kStrip` columns, with zeros past the last column.
ORT_OPTIM_INLINE void pack_strips(const Matrices& m, int64_t first_row, int64_t depth,
                                  float* strips) {
  const int64_t columns = m.columns, whole = columns / kStrip * kStrip;
  const int64_t first = m.b_first + first_row * m.b_row_step;
  const Stored b = m.b;
  if (whole < columns) memset(strips + whole * depth, 0, sizeof(float) * kStrip * depth);
  const auto place = [&](int64_t k, int64_t j) {
    return strips + j / kStrip * kStrip * depth + k * kStrip + j % kStrip;
  };
  alignas(64) float room[4][kBlockDepth + kDepthUnit];
  if (m.b_column_step == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      const float* row = floats_of(b, first + k * m.b_row_step, columns, room[0]);
      for (int64_t j = 0; j < whole; j += kStrip) {
        if (b.type == Type::kFloat) Thread().prefetch(row + 2 * m.b_row_step + j, kStrip);
        memcpy(place(k, j), row + j, sizeof(float) * kStrip);
      }
      if (whole < columns) memcpy(place(k, whole), row + whole, sizeof(float) * (columns - whole));
    }
    return;
  }
  for (int64_t j = 0; j < columns; j += 4) {
    const float* four[4];  // Past the last column, the first of them again.
    for (int n = 0; n < 4; ++n) {
      const int64_t column = j + n < columns ? j + n : j;
      four[n] = floats_of(b, first + column * m.b_column_step, depth, room[n]);
    }
    turn_four(four, depth, place(0, j), kStrip);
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
    if (start_step && start != c) Thread().prefetch(start + i * start_step, kStrip);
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

ORT_OPTIM_LOOP float multiply_matrices(const Matrices& m, float* strips) {
  const int64_t blocks = m.depth ? (m.depth + kBlockDepth - 1) / kBlockDepth : 1;
  const bool gathers = m.a.column_step != 1;
  float* band = strips + (kBlockDepth + kDepthUnit) * kBlockColumns;
  const auto start_of = [&](int64_t block) {
    return block == blocks ? m.depth : m.depth * block / blocks / kDepthUnit * kDepthUnit;
  };
  float squares = 0;
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = start_of(block), depth = start_of(block + 1) - first;
    pack_strips(m, first, depth, strips);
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
        const int64_t start_step = block ? m.c_step : m.start.row_step;
        const float *strip = strips + column * depth, *start = block ? c : m.start.data;
        if (start && !block) start += row * start_step + column;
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
      for (int64_t i = 0; m.measured && block + 1 == blocks && i < height; ++i) {
        const float* c = m.c + (row + i) * m.c_step;  // It is still in the first-level cache.
        squares += Thread().sum(m.columns, [&](auto at) { return at.load(c) * at.load(c); });
      }
    }
  }
  return squares;
}

}  // namespace
}  // namespace ort_optim::cpu
