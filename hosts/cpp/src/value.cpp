#include "value.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "rounding.h"

namespace ort_optim::host {
namespace {

constexpr int kFloat32 = 1, kInt64 = 7, kFloat16 = 10, kBFloat16 = 16;
constexpr size_t kAlignment = 64, kMostBytes = SIZE_MAX / 4;

constexpr Type kTypes[] = {
    {kFloat32, "float32", "F32", 4},
    {2, "uint8", "U8", 1},
    {3, "int8", "I8", 1},
    {4, "uint16", "U16", 2},
    {5, "int16", "I16", 2},
    {6, "int32", "I32", 4},
    {kInt64, "int64", "I64", 8},
    {9, "bool", "BOOL", 1},
    {kFloat16, "float16", "F16", 2},
    {11, "float64", "F64", 8},
    {12, "uint32", "U32", 4},
    {13, "uint64", "U64", 8},
    {kBFloat16, "bfloat16", "BF16", 2},
};

// Calls `use` with a pointer of the value's own type.
template <class Use>
void as_floats(const Value& value, Use use) {
  switch (value.type->code) {
    case kFloat32:
      return use(static_cast<float*>(value.data));
    case kFloat16:
      return use(static_cast<Half*>(value.data));
    case kBFloat16:
      return use(static_cast<BFloat*>(value.data));
  }
  throw Error(std::string(value.type->name) + " is no type of trained weights");
}

int64_t size_of(const Value& value) { return value.bytes() / value.type->size; }

}  // namespace

const Type* type_of(int code) {
  for (const Type& type : kTypes) {
    if (type.code == code) return &type;
  }
  throw Error("there is no numeric type " + std::to_string(code));
}

const Type* type_of(std::string_view name) {
  for (const Type& type : kTypes) {
    if (name == type.name || name == type.stored) return &type;
  }
  throw Error("there is no numeric type " + named(std::string(name)));
}

size_t Value::bytes() const {
  size_t total = type->size;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(total, size, &total) || total > kMostBytes) {
      throw Error("no tensor has the shape " + text_of(shape));
    }
  }
  return total;
}

double Value::number() const {
  if (size_of(*this) == 1 && type->code == kInt64) return *static_cast<int64_t*>(data);
  if (size_of(*this) == 1 && type->code == kFloat32) return *static_cast<float*>(data);
  throw Error("a graph gave a tensor in place of a number");
}

void Value::assign(const Value& source) const {
  if (source.shape != shape) throw Error(text_of(source.shape) + " is not " + text_of(shape));
  if (source.type == type) {
    if (bytes()) std::memmove(data, source.data, bytes());
    return;
  }
  as_floats(*this, [&](auto* to) {
    as_floats(source, [&](const auto* from) {
      for (int64_t i = 0, n = size_of(*this); i < n; ++i) Single{i}.store(to, Single{i}.load(from));
    });
  });
}

void Value::fill(float x) const {
  if (type->code == kInt64 && std::abs(x) < 1e18f) {
    std::fill_n(static_cast<int64_t*>(data), size_of(*this), static_cast<int64_t>(x));
    return;
  }
  as_floats(*this, [&](auto* to) {
    for (int64_t i = 0, n = size_of(*this); i < n; ++i) Single{i}.store(to, x);
  });
}

Value zeros(const Type* type, Shape shape) {
  Value value{type, std::move(shape), nullptr, nullptr};
  size_t room = value.bytes() + kAlignment;
  value.data = std::calloc(room, 1);  // Pages that are never written take no memory.
  if (!value.data) throw std::bad_alloc();
  value.owner.reset(value.data, std::free);
  std::align(kAlignment, value.bytes(), value.data, room);
  return value;
}

Value integer(int64_t x) {
  const auto held = std::make_shared<int64_t>(x);
  return {type_of(kInt64), {}, held.get(), held};
}

Value real(double x) {
  const auto held = std::make_shared<float>(x);
  return {type_of(kFloat32), {}, held.get(), held};
}

bool fits(const Shape& shape, const Shape& declared) {
  return std::equal(shape.begin(), shape.end(), declared.begin(), declared.end(),
                    [](int64_t size, int64_t wanted) { return wanted == -1 || size == wanted; });
}

std::string text_of(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) {
    text += (text.empty() ? "" : ", ") + (size == -1 ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

std::string named(const std::string& name) { return "'" + name + "'"; }

bool starts_with(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

}  // namespace ort_optim::host
