// Copy a block of a product's operands into the order that tiles read them in.
#pragma once

#include "bfloat_tiles.h"

namespace ort_optim::cpu {
namespace {

// A block of b is copied, and stays in the L2 cache. Of a, a band of rows may be copied too.
constexpr int64_t kBlockDepth = 384, kBlockColumns = kLanes == 16 ? 384 : 192, kBand = 24;
constexpr int64_t kDepthUnit = 32;  // Blocks start at multiples of this, where codes fill a vector.

// The terms of the sums from `first` on. A copy has `room` for them, which is whole units.
struct Block {
  int64_t first, depth, room;
};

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

ORT_OPTIM_INLINE bool is_run(const int64_t* offsets, int64_t size) {
  bool run = true;
  for (int64_t i = 1; i < size; ++i) run &= offsets[i] == offsets[0] + i;
  return run;
}

// `pack_strips`, for a b whose places are listed.
ORT_OPTIM_INLINE void pack_listed(const Product& p, Block block, float* strips) {
  const int64_t* along = p.k.second + block.first;
  for (int64_t j = 0; j < p.j.size;) {
    float* to = strips + j / kStrip * kStrip * block.room + j % kStrip;
    if (j % kStrip == 0 && j + kStrip <= p.j.size && is_run(p.j.first + j, kStrip)) {
      for (int64_t k = 0; k < block.depth; ++k) {
        const float* source = p.b + p.j.first[j] + along[k];
        __builtin_prefetch(source + 2 * kStrip);
        memcpy(to + k * kStrip, source, sizeof(float) * kStrip);
      }
      j += kStrip;
      continue;
    }
    const float* four[4];  // Past the last column, the first of them again.
    for (int n = 0; n < 4; ++n) four[n] = p.b + p.j.first[j + n < p.j.size ? j + n : j];
    for (int64_t k = 0; k < block.depth; ++k) {
      const int64_t at = along[k];
      const Quad values{four[0][at], four[1][at], four[2][at], four[3][at]};
      memcpy(to + k * kStrip, &values, sizeof values);
    }
    j += 4;
  }
}

// Lays out a block of b as strips of `kStrip` columns, with finite numbers past the last column.
ORT_OPTIM_INLINE void pack_strips(const Matrices& m, Block block, float* strips) {
  const int64_t columns = m.columns, whole = columns / kStrip * kStrip, depth = block.depth;
  const int64_t first = m.b_first + block.first * m.b_row_step;
  const Stored b = m.b;
  if (whole < columns) memset(strips + whole * block.room, 0, sizeof(float) * kStrip * depth);
  if (m.listed) return pack_listed(*m.listed, block, strips);
  const auto place = [&](int64_t k, int64_t j) {
    return strips + j / kStrip * kStrip * block.room + k * kStrip + j % kStrip;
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

// Rounds the strips to pairs of bfloat16, where they lie.
ORT_OPTIM_INLINE void pair_strips(int64_t columns, Block block, float* strips) {
  for (int64_t j = 0; j < columns; j += kStrip, strips += kStrip * block.room) {
    memset(strips + kStrip * block.depth, 0, sizeof(float) * kStrip * (block.room - block.depth));
    pair_up(strips, kStrip * block.room, strips);
  }
}

// Copies a band of a transposed a, so that the values of a row are `kBand` apart.
ORT_OPTIM_INLINE void pack_band(const Matrices& m, Block block, int64_t row, float* band) {
  const float* from = m.a.data + row + block.first * m.a.column_step;
  for (int64_t k = 0; k < block.depth; ++k, from += m.a.column_step) {
    Thread().prefetch(from + 12 * m.a.column_step, kBand);
    if (row + kBand <= m.rows) {
      memcpy(band + k * kBand, from, sizeof(float) * kBand);
    } else {
      memcpy(band + k * kBand, from, sizeof(float) * (m.rows - row));
    }
  }
}

// Where that row of a has the block's first term, or from where its places are listed.
ORT_OPTIM_INLINE const float* row_of(const Matrices& m, Block block, int64_t row) {
  if (m.listed) return m.listed->a + m.listed->i.first[row];
  return m.a.data + row * m.a.row_step + block.first * m.a.column_step;
}

// Copies `height` rows of any a as pairs of bfloat16. They start `room` words apart.
ORT_OPTIM_INLINE void pair_band(const Matrices& m, Block block, int64_t row, int64_t height,
                                float* band) {
  const bool turned = !m.listed && m.a.column_step != 1;
  for (int64_t k = 0; turned && k < block.depth; k += 4) {
    const float* four[4];
    for (int n = 0; n < 4; ++n) {
      four[n] = row_of(m, block, row) + (k + n < block.depth ? k + n : k) * m.a.column_step;
    }
    turn_four(four, height, band + k, block.room);
  }
  for (int64_t i = 0; i < height; ++i, band += block.room) {
    const float* from = row_of(m, block, row + i);
    if (m.listed) {
      const int64_t* along = m.listed->k.first + block.first;
      for (int64_t k = 0; k < block.depth; ++k) band[k] = from[along[k]];
    } else if (!turned && block.depth == block.room) {
      pair_up(from, block.room, band);
      continue;
    } else if (!turned) {
      memcpy(band, from, sizeof(float) * block.depth);
    }
    memset(band + block.depth, 0, sizeof(float) * (block.room - block.depth));
    pair_up(band, block.room, band);
  }
}

}  // namespace
}  // namespace ort_optim::cpu
