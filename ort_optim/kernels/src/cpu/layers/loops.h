// The inner loops of a model's layers, which are compiled once for each instruction set.
#pragma once

#include "../../tasks.h"

namespace ort_optim::cpu {

// One index of a product: where each of its values lies in the two tensors that have it.
struct Index {
  const int64_t *first, *second;
  int64_t size;
};

// c[i.second + j.second] = the sum over k of a[i.first + k.first] * b[j.first + k.second].
// Vectors run along `j`.
struct Product {
  static constexpr int64_t kMostSums = 3 << 14;  // In one call, with `j` rounded up to strips.
  const float *a, *b;
  float* c;
  Index i, j, k;
  bool in_bfloat = false;
};

// A matrix of which one step is 1, or 0 if it is broadcast.
struct Strided {
  const float* data;
  int64_t row_step, column_step;
};

// Floats of any width, or codes of `bits` that stand for (level - zero) * scale.
struct Stored {
  const void* data;
  Type type;
  int bits, block_shift;        // A block of codes shares its scale and its zero.
  const float *scales, *zeros;  // Without `zeros`, each is the middle code.
  const float* levels;          // If given, there is no zero, and a byte's high code comes first.
};

enum class Activation { kGelu, kTanhGelu, kSilu, kSigmoid, kRelu };

// y = activation(x) * gated, or with `g` the gradients of the two. `gated` may be null.
struct Activating {
  Activation kind;
  const float *x, *gated, *g;
  float *result, *dgated;
};

// c = a * b + start. One of b's steps is 1, and they count from its element `b_first`.
struct Matrices {
  Strided a;
  Stored b;
  int64_t b_first, b_row_step, b_column_step;
  Strided start;  // Its data may be null.
  float* c;
  int64_t c_step, rows, columns, depth;
  bool in_bfloat;          // Whether a and b are rounded to bfloat16, if that is faster here.
  bool measured;           // Whether the product returns the sum of the squares of c.
  Activating then;         // If it has a result, it follows the product. Its rows lie as c's do.
  float *a_sums, *b_sums;  // Any of these gets the sums over the depth. For a's, it is transposed.
  const Product* listed;   // If given, it stands in for a and b.
};

// One head of queries: see `Attention` in model/layers/attention.py. The masks' data may be null.
struct Head {
  Strided mask, keep, dropout, places, first, last;
  const float *queries, *g;
  float *result, *dmask;  // With `g`, the result is the queries' gradient. `dmask` may be null.
};

// Every `parts`th block of rows of some heads that share their keys and values.
struct Attention {
  static constexpr int64_t kRows = 48, kPadding = 16;
  int64_t rows, columns, depth, width;  // Queries, keys, and the sizes of a key and of a value.
  float scale, hidden, masked;          // `masked` is NaN if no row counts as empty.
  int64_t part, parts, head_count;
  const Head* heads;
  const float *keys, *values;
  bool backward;
  float *dkeys, *dvalues;

  int64_t scratch() const {
    const int64_t across = columns + 2 * kPadding, wide = depth + width + 2 * kPadding;
    return 3 * (across + kRows) * (wide + kRows) + across;
  }
};

// One channel of a depthwise convolution. Both planes are laid out in scratch so that
// y[p] = the sum over t of w[t] * x[p + taps[t]], with zeros wherever no element is placed.
struct Depthwise {
  static constexpr int64_t kBlock = 64;  // Each stretch below is a multiple of this.
  const int64_t *x_places, *y_places, *taps;
  int64_t x_size, y_size, tap_count;
  int64_t phases, phase_room, y_room;  // x has a stretch for each remainder by the strides.
  int64_t scratch() const { return (phases + 4) * phase_room; }
};

// One channel of a batch normalization, whose result is then clipped.
struct Channel {
  int64_t images, stride, size;
  float scale, bias, epsilon, low, high;
  bool open;  // No gradient passes at the limits themselves.
};

struct Normalized {
  const float *scale, *bias;  // The bias may be null.
  int64_t width;
  float epsilon;
  bool centered;
};

struct Layers {
  void (*depthwise)(const Depthwise&, const float* x, const float* w, float* y, float* scratch);
  void (*depthwise_input)(const Depthwise&, const float* g, const float* w, float* dx,
                          float* scratch);
  // Adds to `dw`.
  void (*depthwise_weights)(const Depthwise&, const float* x, const float* g, float* dw,
                            float* scratch);

  int64_t lanes, strip, most_columns;  // Columns go by vectors, which make up strips.
  int64_t matrix_scratch;              // In floats.
  bool (*has_bfloat)();
  float (*multiply_matrices)(const Matrices&, float* scratch);
  void (*multiply_listed)(const Product&, float* scratch);
  void (*attend)(const Attention&, float* scratch);

  void (*batch_norm)(const Channel&, const float* x, float* y, float* mean, float* variance);
  void (*batch_norm_gradient)(const Channel&, const float* g, const float* x, float mean,
                              float variance, float* dx, float* dscale, float* dbias);
  void (*layer_norm)(const Normalized&, int64_t rows, const float* x, float* y);
  // Adds to `sums` the gradient of the scale, and after it that of the bias.
  void (*layer_norm_gradient)(const Normalized&, int64_t rows, const float* g, const float* x,
                              float* dx, float* sums);

  void (*activate)(const Activating&, int64_t begin, int64_t end);
  void (*rotate)(int64_t half, bool back, const float* x, const float* cos, const float* sin,
                 float* y);
  void (*softmax_gradient)(int64_t width, const float* y, const float* g, float* result);
  // The loss of one row. It writes `g` times its gradient to any `dx`.
  float (*cross_entropy)(int64_t width, const float* x, int64_t label, float g, float* dx);
  // Bag `i` goes to `sums + i * step`. There are indices, and each has been checked.
  void (*sum_bags)(const Bags&, int64_t begin, int64_t end, float* sums, int64_t step);
};

}  // namespace ort_optim::cpu
