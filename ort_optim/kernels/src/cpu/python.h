// The few functions of Python's stable interface that the library calls. They are passed in, so
// that nothing of Python is linked, and one build serves every version.
#pragma once

#include <cstdint>
#include <string_view>

namespace ort_optim::cpu {

// In the order of `_PYTHON` in kernels/__init__.py.
struct Python {
  static constexpr int kContiguous = 0x38;
  struct View {
    void *data, *owner;
    intptr_t bytes, item_size;
    int read_only, rank;
    char* format;
    intptr_t *shape, *strides, *suboffsets;
    void* internal;
  };

  void* (*item_of_list)(void*, intptr_t);
  int (*view)(void*, View*, int);
  void (*release)(View*);
  void (*clear_error)();
  const char* (*utf8)(void*, intptr_t*);
  int (*compare)(void*, void*);

  // A string with a lone surrogate has no UTF-8, and gets a byte that no valid one has.
  std::string_view text(void* string) const {
    intptr_t size;
    if (const char* bytes = utf8(string, &size)) return {bytes, static_cast<size_t>(size)};
    clear_error();
    return "\xff";
  }
};

}  // namespace ort_optim::cpu
