// Tensors as the host holds them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace ort_optim::host {

using Error = std::runtime_error;
using Shape = std::vector<int64_t>;  // Where it is declared, -1 is any size.

struct Type {
  int code;            // ONNX's.
  const char* name;    // NumPy's.
  const char* stored;  // That of safetensors.
  size_t size;
};

// By code, or by either name. It throws for any other.
const Type* type_of(int code);
const Type* type_of(std::string_view name);

// A copy shares the memory, which lasts as long as `owner`, if there is one.
struct Value {
  const Type* type = nullptr;
  Shape shape;
  void* data = nullptr;
  std::shared_ptr<void> owner;

  // It throws for a negative size, or past any memory.
  size_t bytes() const;
  std::string_view view() const { return {static_cast<const char*>(data), bytes()}; }
  // Of a scalar that is float32 or int64.
  double number() const;
  // From a value of the same shape: of the same type, or else float32 or a 16-bit float.
  void assign(const Value& source) const;
  void fill(float x) const;
};

using Values = std::map<std::string, Value>;

Value zeros(const Type* type, Shape shape);
Value integer(int64_t x);
Value real(double x);

bool fits(const Shape& shape, const Shape& declared);
std::string text_of(const Shape& shape);
std::string named(const std::string& name);
bool starts_with(std::string_view text, std::string_view start);

}  // namespace ort_optim::host
