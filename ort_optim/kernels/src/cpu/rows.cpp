// What Python calls outside any graph: loans, and loops over ids and row numbers. kernels/rows.py
// says what each of those means, and has the same in NumPy.

#include <algorithm>
#include <cstdint>

#include "../exports.h"
#include "loans.h"
#include "python.h"

namespace {

using ort_optim::cpu::Python;

constexpr int64_t kAhead = 16, kRowsInABlock = 64;

inline uint32_t home(int64_t id, uint64_t slots) {
  uint64_t x = static_cast<uint64_t>(id);
  x = (x ^ x >> 32) * 0x9E3779B97F4A7C15u;
  x = (x ^ x >> 29) * 0xBF58476D1CE4E5B9u;
  return static_cast<uint32_t>((x >> 32) * slots >> 32);
}

inline uint32_t after(uint32_t place, uint64_t slots) { return place + 1 < slots ? place + 1 : 0; }

// One column of strings: Python's objects, or else Arrow's offsets and bytes.
struct Texts {
  const Python& python;
  void* const* objects;
  const int64_t* offsets;
  const char* bytes;

  std::string_view operator[](int64_t i) const {
    return objects ? python.text(objects[i])
                   : std::string_view(bytes + offsets[i], offsets[i + 1] - offsets[i]);
  }

  bool has(int64_t i, void* key) const {
    if (objects) return objects[i] == key || !python.compare(objects[i], key);
    return (*this)[i] == python.text(key);
  }
};

// A probe misses the cache for its slot, for its key, and for a string's text. A block of ids goes
// through each of those together, so that the misses overlap.
template <class Key, class Equals>
void find(const uint32_t* slots, int64_t size, const Key* keys, int64_t count,
          const int64_t* hashes, int64_t n, int64_t* rows, Equals equals) {
  constexpr int kBlock = 128;
  for (int64_t start = 0; start < n; start += kBlock, hashes += kBlock, rows += kBlock) {
    uint32_t places[kBlock];
    int open[kBlock], left = static_cast<int>(std::min<int64_t>(kBlock, n - start));
    for (int i = 0; i < left; ++i) {
      open[i] = i;
      __builtin_prefetch(slots + (places[i] = home(hashes[i], size)));
    }
    while (left) {
      int kept = 0;
      for (int k = 0; k < left; ++k) {
        const int i = open[kept] = open[k];
        rows[i] = int64_t{slots[places[i]]} - 1;
        __builtin_prefetch(keys + std::max<int64_t>(rows[i], 0));
        kept += rows[i] >= 0;
      }
      if constexpr (std::is_pointer_v<Key>) {
        for (int k = 0; k < kept; ++k) {
          if (rows[open[k]] >= count) continue;
          const char* object = static_cast<const char*>(keys[rows[open[k]]]);
          __builtin_prefetch(object), __builtin_prefetch(object + 63);
        }
      }
      left = 0;
      for (int k = 0; k < kept; ++k) {
        const int i = open[left] = open[k];
        places[i] = after(places[i], size);
        left += rows[i] >= count || !equals(start + i, keys[rows[i]]);
      }
    }
  }
}

}  // namespace

// `list` has arrays of float32 or int64. `written` has the starts of so many ranges of addresses,
// ascending, and then their ends. See kernels/loans.py.
ORT_OPTIM_EXPORT int64_t ort_optim_lend(const Python* python, int64_t ticket, void* list, int64_t n,
                                        const uint64_t* written, int64_t ranges) try {
  using namespace ort_optim;
  std::vector<Tensor>& arrays = cpu::Loan::offered(ticket);
  arrays.clear();
  arrays.reserve(n);
  for (int64_t i = 0; i < n; ++i) {
    Python::View view;
    if (python->view(python->item_of_list(list, i), &view, Python::kContiguous)) {
      python->clear_error();
      return i;
    }
    Tensor array;
    array.type = view.item_size == 8 ? Type::kInt64 : Type::kFloat, array.data = view.data;
    array.shape.rank = std::min<size_t>(view.rank, Shape::kMaxRank);
    std::copy_n(view.shape, array.shape.rank, array.shape.sizes);
    const uint64_t start = reinterpret_cast<uintptr_t>(view.data), end = start + view.bytes;
    const int64_t before = std::lower_bound(written, written + ranges, end) - written;
    const bool unfit = start % view.item_size || (before && written[ranges + before - 1] > start);
    python->release(&view);
    if (unfit && end > start) return i;
    arrays.push_back(array);
  }
  return n;
} catch (const std::bad_alloc&) {
  return -1;
}

ORT_OPTIM_EXPORT void ort_optim_find(const uint32_t* slots, int64_t size, const int64_t* keys,
                                     int64_t count, const int64_t* ids, int64_t n, int64_t* rows) {
  find(slots, size, keys, count, ids, n, rows,
       [=](int64_t i, int64_t key) { return ids[i] == key; });
}

ORT_OPTIM_EXPORT void ort_optim_hash_texts(const Python* python, void* const* objects,
                                           const int64_t* offsets, const char* bytes, int64_t n,
                                           int64_t* hashes) {
  const Texts texts{*python, objects, offsets, bytes};
  for (int64_t i = 0; i < n; ++i) {
    if (objects && i + kAhead < n) __builtin_prefetch(objects[i + kAhead]);
    hashes[i] = std::hash<std::string_view>()(texts[i]);
  }
}

ORT_OPTIM_EXPORT void ort_optim_find_texts(const Python* python, void* const* objects,
                                           const int64_t* offsets, const char* bytes,
                                           const uint32_t* slots, int64_t size, void* const* keys,
                                           int64_t count, const int64_t* hashes, int64_t n,
                                           int64_t* rows) {
  const Texts texts{*python, objects, offsets, bytes};
  find(slots, size, keys, count, hashes, n, rows,
       [&](int64_t i, void* key) { return texts.has(i, key); });
}

ORT_OPTIM_EXPORT void ort_optim_insert(uint32_t* slots, int64_t size, const int64_t* ids,
                                       const int64_t* rows, int64_t n) {
  for (int64_t i = 0; i < n; ++i) {
    if (i + kAhead < n) __builtin_prefetch(slots + home(ids[i + kAhead], size), 1);
    uint32_t place = home(ids[i], size);
    while (slots[place]) place = after(place, size);
    slots[place] = static_cast<uint32_t>(rows[i] + 1);
  }
}

// `slots` are zeros, and more than `n`.
ORT_OPTIM_EXPORT int64_t ort_optim_distinct(uint32_t* slots, int64_t size, const int64_t* values,
                                            int64_t n, int64_t* found, int64_t* inverse) {
  uint32_t count = 0;
  for (int64_t i = 0; i < n; ++i) {
    const int64_t value = values[i];
    uint32_t place = home(value, size);
    while (slots[place] && found[slots[place] - 1] != value) place = after(place, size);
    if (!slots[place]) {
      found[count] = value;
      slots[place] = ++count;
    }
    inverse[i] = slots[place] - 1;
  }
  return count;
}

ORT_OPTIM_EXPORT void ort_optim_stamp(uint32_t* stamps, int64_t size, uint32_t* blocks,
                                      const int64_t* rows, int64_t n, int64_t time) {
  for (int64_t i = 0; i < n; ++i) {
    if (rows[i] < 0 || rows[i] >= size) continue;
    blocks[rows[i] / kRowsInABlock] = stamps[rows[i]] = static_cast<uint32_t>(time);
  }
}

ORT_OPTIM_EXPORT void ort_optim_add_rows(float* sums, int64_t size, int64_t width,
                                         const int64_t* rows, const float* values, int64_t n,
                                         float factor) {
  for (int64_t i = 0; i < n; ++i, values += width) {
    if (rows[i] < 0 || rows[i] >= size) continue;
    float* __restrict sum = sums + rows[i] * width;
    for (int64_t column = 0; column < width; ++column) sum[column] += factor * values[column];
  }
}
