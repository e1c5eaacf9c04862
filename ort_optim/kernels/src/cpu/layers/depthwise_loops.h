// The loops of depthwise convolutions. Only maths.cpp includes this.
#pragma once

#include "../team.h"
#include "loops.h"

namespace ort_optim::cpu {
namespace {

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
