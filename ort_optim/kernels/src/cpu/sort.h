// A stable radix sort on a range of bits.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "parallel.h"

namespace ort_optim::cpu {

class RadixSort {
 public:
  RadixSort(Workspace& workspace, int64_t size, int low_bit, int bits, int64_t tail)
      : size_(size),
        tail_(tail),
        low_bit_(low_bit),
        passes_(static_cast<int>(ceil_div(bits, size < 4096 ? 8 : 12))),
        digit_bits_(static_cast<int>(ceil_div(bits, passes_))),
        grain_(std::max<int64_t>(kSmallestPiece, ceil_div(size, kMostPieces))),
        keys_(workspace.take<uint64_t>(size + tail)),
        spare_(workspace.take<uint64_t>(size + tail)),
        counts_(workspace.take<uint32_t>(std::max<int64_t>(ceil_div(size, grain_), 2)
                                         << digit_bits_)) {}

  // Takes `key(i)` for each i. The bits below `low_bit` must ascend.
  template <class Key>
  void fill(Key key) {
    uint64_t* const keys = keys_;
    const int64_t size = size_, digits = int64_t{1} << digit_bits_;
    if (!is_counted_at_once()) {
      for (int64_t i = 0; i < size; ++i) keys[i] = key(i);
      return;
    }
    uint32_t *const low = counts_, *const high = counts_ + digits;
    const int first = low_bit_, second = low_bit_ + digit_bits_;
    std::fill_n(low, 2 * digits, 0);
    for (int64_t i = 0; i < size; ++i) {
      const uint64_t own = keys[i] = key(i);
      ++low[own >> first & (digits - 1)], ++high[own >> second & (digits - 1)];
    }
  }

  const uint64_t* keys() const { return keys_; }

  // The result ends in `tail` zeros.
  const uint64_t* sort(const Queue& queue) {
    if (size_ <= 64) std::sort(keys_, keys_ + size_);
    for (int pass = 0; size_ > 64 && pass < passes_; ++pass) {
      distribute(queue, pass);
      std::swap(keys_, spare_);
    }
    std::fill_n(keys_ + size_, tail_, 0);
    return keys_;
  }

 private:
  static constexpr int64_t kSmallestPiece = 1 << 16, kMostPieces = 32;

  // A load waits for the addresses of earlier stores, and here those come from loads. Loading a
  // few keys ahead of their stores lets those waits overlap.
  template <class Body>
  static void in_batches(const uint64_t* keys, int64_t begin, int64_t end, Body body) {
    for (; begin + 4 <= end; begin += 4) {
      body(std::array{keys[begin], keys[begin + 1], keys[begin + 2], keys[begin + 3]});
    }
    for (; begin < end; ++begin) body(std::array{keys[begin]});
  }

  // The usual case, in which both passes' digits are counted while the keys are made.
  bool is_counted_at_once() const { return size_ > 64 && size_ <= grain_ && passes_ == 2; }

  void distribute(const Queue& queue, int pass) const {
    const int shift = low_bit_ + pass * digit_bits_;
    const bool counted = is_counted_at_once();
    uint32_t* const all = counts_ + (counted ? pass << digit_bits_ : 0);
    const int64_t digits = int64_t{1} << digit_bits_, pieces = ceil_div(size_, grain_);
    const uint64_t* from = keys_;
    uint64_t* to = spare_;
    const auto digit = [shift, digits](uint64_t key) { return key >> shift & (digits - 1); };

    in_pieces(queue, counted ? 0 : size_, grain_, [=](int64_t piece, int64_t begin, int64_t end) {
      uint32_t* counts = all + piece * digits;
      std::fill_n(counts, digits, 0);
      in_batches(from, begin, end, [&](const auto& keys) {
        for (uint64_t key : keys) ++counts[digit(key)];
      });
    });
    uint32_t placed = 0;
    for (int64_t value = 0; value < digits; ++value) {
      for (int64_t piece = 0; piece < pieces; ++piece) {
        placed += std::exchange(all[piece * digits + value], placed);
      }
    }
    in_pieces(queue, size_, grain_, [=](int64_t piece, int64_t begin, int64_t end) {
      uint32_t* next = all + piece * digits;
      in_batches(from, begin, end, [=](const auto& keys) {
        auto places = keys;
        for (uint64_t& place : places) place = next[digit(place)]++;
        for (size_t i = 0; i < keys.size(); ++i) to[places[i]] = keys[i];
      });
    });
  }

  int64_t size_, tail_;
  int low_bit_, passes_, digit_bits_;
  int64_t grain_;
  uint64_t *keys_, *spare_;
  uint32_t* counts_;
};

}  // namespace ort_optim::cpu
