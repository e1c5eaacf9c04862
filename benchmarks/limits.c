/* Yardsticks that no peer's bad day can flatter. limits.py compiles this for the machine. */
#include <stdint.h>

/* The memory traffic that a sparse step cannot avoid: it reads the gradient once, and reads and
   writes each touched row and its state. `width` is a multiple of 16. */
float traffic(const float* gradient, int64_t size, float* table, float* state, const int64_t* rows,
              int64_t count, int64_t width) {
  float sums[32] = {0}, total = 0;
  for (int64_t i = 0; i + 32 <= size; i += 32) {
    for (int lane = 0; lane < 32; ++lane) sums[lane] += gradient[i + lane];
  }
  for (int64_t i = 0; i < count; ++i) {
    if (i + 16 < count) {
      const float* later = table + rows[i + 16] * width;
      for (int64_t column = 0; column < width; column += 16) __builtin_prefetch(later + column);
      __builtin_prefetch(later + width - 1);
      __builtin_prefetch(state + rows[i + 16]);
    }
    for (float *row = table + rows[i] * width, *end = row + width; row < end; row += 16) {
      for (int lane = 0; lane < 16; ++lane) row[lane] += 1e-6f;
    }
    state[rows[i]] += 1e-6f;
  }
  for (int lane = 0; lane < 32; ++lane) total += sums[lane];
  return total;
}

/* Stores to places that are loaded, or else counted. If no load may pass a store whose address is
   not yet known, the first kind takes longer. */
void stores(const volatile uint32_t* places, volatile uint32_t* target, int64_t count, int loaded) {
  for (int round = 0; round < 1000; ++round) {
    if (loaded) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) target[places[i]] = 1;
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) target[i] = places[i];
    }
  }
}
