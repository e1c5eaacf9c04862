// The loops of convolutions. Only maths.cpp includes this.
#pragma once

#include "../team.h"
#include "loops.h"

namespace ort_optim::cpu {
namespace {

constexpr int kPanel = 2 * kLanes, kTile = kLanes == 16 ? 8 : 6, kDepth = 256;

ORT_OPTIM_INLINE bool is_run(const int64_t* offsets, int64_t size) {
  bool run = true;
  for (int64_t i = 1; i < size; ++i) run &= offsets[i] == offsets[0] + i;
  return run;
}

// Copies `depth` values of `k`, from `first`, into rows of one panel.
ORT_OPTIM_INLINE void pack(const Product& p, int64_t first, int64_t depth, float* panel) {
  const int64_t* along = p.k.second + first;
  if (p.j.size == kPanel && is_run(p.j.first, kPanel)) {
    for (int64_t k = 0; k < depth; ++k) {
      const float* source = p.b + p.j.first[0] + along[k];
      __builtin_prefetch(source + 2 * kPanel);
      memcpy(panel + k * kPanel, source, sizeof(float) * kPanel);
    }
    return;
  }
  for (int64_t j = 0; j < kPanel; j += 4) {
    const float* sources[4];  // Past the last column, that one again.
    for (int n = 0; n < 4; ++n)
      sources[n] = p.b + p.j.first[j + n < p.j.size ? j + n : p.j.size - 1];
    for (int64_t k = 0; k < depth; ++k) {
      const int64_t at = along[k];
      const Quad values{sources[0][at], sources[1][at], sources[2][at], sources[3][at]};
      memcpy(panel + k * kPanel + j, &values, sizeof values);
    }
  }
}

ORT_OPTIM_INLINE void add_tile(const Product& p, int64_t row, const int64_t* along, int64_t depth,
                               const float* panel, bool resume, float* sums) {
  const float* rows[kTile];
  Floats left[kTile], right[kTile];
#pragma GCC unroll 8
  for (int i = 0; i < kTile; ++i) {
    rows[i] = p.a + p.i.first[row + i < p.i.size ? row + i : row];
    left[i] = right[i] = Floats{};
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, panel += kPanel) {
    const Floats b0 = Wide{0}.load(panel), b1 = Wide{kLanes}.load(panel);
    const int64_t at = along[k];
#pragma GCC unroll 8
    for (int i = 0; i < kTile; ++i) {
      left[i] += b0 * rows[i][at];
      right[i] += b1 * rows[i][at];
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kTile; ++i) {
    const Wide first{i * kPanel}, second{i * kPanel + kLanes};
    first.store(sums, resume ? left[i] + first.load(sums) : left[i]);
    second.store(sums, resume ? right[i] + second.load(sums) : right[i]);
  }
}

ORT_OPTIM_LOOP void multiply(const Product& given) {
  const Product p = given;
  alignas(64) float panel[kDepth * kPanel], sums[Product::kMostRows * kPanel];
  static_assert(Product::kMostRows % kTile == 0);
  const bool run = p.j.size == kPanel && is_run(p.j.second, kPanel);
  const int64_t blocks = p.k.size ? (p.k.size + kDepth - 1) / kDepth : 1;
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = p.k.size * block / blocks,
                  depth = p.k.size * (block + 1) / blocks - first;
    pack(p, first, depth, panel);
    for (int64_t row = 0; row < p.i.size; row += kTile) {
      add_tile(p, row, p.k.first + first, depth, panel, block > 0, sums + row * kPanel);
      for (int64_t i = row; run && block + 1 == blocks && i < row + kTile && i < p.i.size; ++i) {
        float* target = p.c + p.i.second[i] + p.j.second[0];
        __builtin_prefetch(target + 2 * kPanel, 1);
        memcpy(target, sums + i * kPanel, sizeof(float) * kPanel);
      }
    }
  }
  for (int64_t row = 0; !run && row < p.i.size; row += 128) {
    const int64_t end = row + 128 < p.i.size ? row + 128 : p.i.size;
    for (int64_t j = 0; j < p.j.size; ++j) {
      float* target = p.c + p.j.second[j];
#pragma GCC unroll 4
      for (int64_t i = row; i < end; ++i) target[p.i.second[i]] = sums[i * kPanel + j];
    }
  }
}

// Between a plane and its places in scratch. Within a row, places are consecutive or far apart.
template <bool kIn, class Plane>
ORT_OPTIM_INLINE void move_plane(Plane* plane, const int64_t* places, int64_t size, bool rising,
                                 float* scratch) {
  int64_t i = 0;
  for (; rising && i + kLanes <= size && places[i + kLanes - 1] - places[i] == kLanes - 1;
       i += kLanes) {
    if constexpr (kIn)
      Wide{places[i]}.store(scratch, Wide{i}.load(plane));
    else
      Wide{i}.store(plane, Wide{places[i]}.load(scratch));
  }
#pragma GCC unroll 4
  for (; i < size; ++i) {
    if constexpr (kIn)
      scratch[places[i]] = plane[i];
    else
      plane[i] = scratch[places[i]];
  }
}

// target[p] = the sum over the taps in [from, to) of w[t] * source[p + sign * taps[t]].
ORT_OPTIM_INLINE void correlate(const Depthwise& d, const float* source, const float* w, int sign,
                                int64_t from, int64_t to, int64_t size, float* target) {
  for (int64_t p = 0; p < size; p += 4 * kLanes) {
    Floats sums[4] = {};
    for (int64_t t = 0; t < d.tap_count; ++t) {
      if (d.taps[t] < from || d.taps[t] >= to) continue;
      const float* at = source + p + sign * (d.taps[t] - from);
      for (int n = 0; n < 4; ++n) sums[n] += Wide{n * kLanes}.load(at) * w[t];
    }
    for (int n = 0; n < 4; ++n) Wide{p + n * kLanes}.store(target, sums[n]);
  }
}

// In scratch, x has a spare stretch after it, and y one on each side.
ORT_OPTIM_INLINE float* y_of(const Depthwise& d, float* scratch) {
  return scratch + (d.phases + 2) * d.phase_room;
}

ORT_OPTIM_LOOP void depthwise(const Depthwise& d, const float* x, const float* w, float* y,
                              float* scratch) {
  move_plane<true>(x, d.x_places, d.x_size, d.phases == 1, scratch);
  correlate(d, scratch, w, 1, 0, INT64_MAX, d.y_room, y_of(d, scratch));
  move_plane<false>(y, d.y_places, d.y_size, true, y_of(d, scratch));
}

ORT_OPTIM_LOOP void depthwise_input(const Depthwise& d, const float* g, const float* w, float* dx,
                                    float* scratch) {
  move_plane<true>(g, d.y_places, d.y_size, true, y_of(d, scratch));
  for (int64_t from = 0; from < d.phases * d.phase_room; from += d.phase_room) {
    correlate(d, y_of(d, scratch), w, -1, from, from + d.phase_room, d.phase_room, scratch + from);
  }
  move_plane<false>(dx, d.x_places, d.x_size, d.phases == 1, scratch);
}

ORT_OPTIM_LOOP void depthwise_weights(const Depthwise& d, const float* x, const float* g, float* dw,
                                      float* scratch) {
  float* placed = y_of(d, scratch);
  move_plane<true>(x, d.x_places, d.x_size, d.phases == 1, scratch);
  move_plane<true>(g, d.y_places, d.y_size, true, placed);
  for (int64_t t = 0; t < d.tap_count; ++t) {
    Floats sums[4] = {};
    for (int64_t p = 0; p < d.y_room; p += 4 * kLanes) {
      for (int n = 0; n < 4; ++n) {
        const Wide at{p + n * kLanes};
        sums[n] += at.load(placed) * at.load(scratch + d.taps[t]);
      }
    }
    dw[t] += total((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
}

}  // namespace
}  // namespace ort_optim::cpu
