// A node's attributes, inputs and outputs, read through the C API and checked.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>

#include "ort_api.h"
#include "tasks.h"

namespace ort_optim {

inline void check(const ort::Api& api, ort::Status* status) {
  if (!status) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw std::runtime_error(message);
}

// An option that a node lacks has its default, `otherwise`: the graph may be older than it is.
class Attributes {
 public:
  Attributes(const ort::Api& api, const ort::KernelInfo* info) : api_(api), info_(info) {}

  // Those of one of several like parts, which are named as "group2.eps" is.
  Attributes part(const char* kind, int64_t number) const {
    Attributes part = *this;
    part.prefix_ = kind + std::to_string(number) + '.';
    return part;
  }

  float number(const char* name, float otherwise) const {
    float value;
    const bool given =
        found(name, api_.KernelInfoGetAttribute_float(info_, (prefix_ + name).c_str(), &value));
    return given ? value : otherwise;
  }

  int64_t integer(const char* name, int64_t otherwise, int64_t at_least = INT64_MIN) const {
    int64_t value;
    if (!found(name, api_.KernelInfoGetAttribute_int64(info_, (prefix_ + name).c_str(), &value))) {
      value = otherwise;
    }
    if (value < at_least) {
      throw std::invalid_argument(name + (" must be at least " + std::to_string(at_least)));
    }
    return value;
  }

  // For what is no option, and so has no default.
  int64_t required(const char* name) const { return integer(name, -1, 0); }

  bool flag(const char* name, bool otherwise) const { return integer(name, otherwise) != 0; }

  std::string text(const char* name, const char* otherwise) const {
    char value[64];
    size_t size = sizeof value;
    const std::string key = prefix_ + name;
    return found(name, api_.KernelInfoGetAttribute_string(info_, key.c_str(), +value, &size))
               ? value
               : otherwise;
  }

  // The position of a string attribute's value among `allowed`.
  int choice(const char* name, std::initializer_list<const char*> allowed,
             const char* otherwise) const {
    const std::string value = text(name, otherwise);
    for (const char* const& option : allowed) {
      if (option == value) return static_cast<int>(&option - allowed.begin());
    }
    throw std::invalid_argument(name + (" cannot be " + value));
  }

 private:
  // Only ORT's message tells a missing attribute from one of the wrong type.
  bool found(const char* name, ort::Status* status) const {
    if (!status) return true;
    const std::string message = api_.GetErrorMessage(status);
    api_.ReleaseStatus(status);
    if (message.find("No attribute with name") != std::string::npos) return false;
    throw std::invalid_argument(name + (": " + message));
  }

  const ort::Api& api_;
  const ort::KernelInfo* info_;
  std::string prefix_;
};

struct Shape {
  static constexpr size_t kMaxRank = 32;
  size_t rank;
  int64_t sizes[kMaxRank];

  static Shape of(std::initializer_list<int64_t> sizes) {
    Shape shape;
    shape.rank = sizes.size();
    std::copy(sizes.begin(), sizes.end(), shape.sizes);
    return shape;
  }

  int64_t rows() const { return rank ? sizes[0] : 1; }
  int64_t size() const { return rows() * width(); }

  int64_t width() const {
    int64_t width = 1;
    for (size_t axis = 1; axis < rank; ++axis) width *= sizes[axis];
    return width;
  }

  Shape with_rows(int64_t rows) const {
    Shape shape = *this;
    shape.sizes[0] = rows;
    return shape;
  }

  bool operator==(const Shape& other) const {
    return std::equal(sizes, sizes + rank, other.sizes, other.sizes + other.rank);
  }

  std::string text() const {
    std::string text = "[";
    for (size_t axis = 0; axis < rank; ++axis) {
      text += (axis ? ", " : "") + std::to_string(sizes[axis]);
    }
    return text + "]";
  }
};

struct Tensor {
  const char* role;
  Type type;
  Shape shape;
  void* data;

  size_t bytes() const {
    if (type == Type::kByte) return shape.size();
    return shape.size() * (type == Type::kInt64 ? 8 : type == Type::kFloat ? 4 : 2);
  }

  const Tensor& of_type(std::initializer_list<Type> allowed) const {
    if (std::find(allowed.begin(), allowed.end(), type) == allowed.end()) {
      refuse("has the wrong element type, " + std::to_string(static_cast<int>(type)));
    }
    return *this;
  }

  const Tensor& shaped(const Shape& expected) const {
    if (!(shape == expected)) refuse("has shape " + shape.text() + ", not " + expected.text());
    return *this;
  }

  template <class T>
  const T* as() const {
    return static_cast<const T*>(of_type({sizeof(T) == 8 ? Type::kInt64 : Type::kFloat}).data);
  }

  [[noreturn]] void refuse(const std::string& problem) const {
    throw std::invalid_argument(std::string("input '") + role + "' " + problem);
  }
};

// One run of a node. Inputs and outputs are taken in order.
//
// Asking ORT for a type and shape costs an allocation, which small parameters notice. Types cannot
// change between runs, so those of scalars and outputs are left out once a node has `run_before`.
class Node {
 public:
  Node(const ort::Api& api, ort::KernelContext* context, bool run_before, int threads)
      : api_(api), context_(context), run_before_(run_before), threads_(threads) {
    check(api_, api_.KernelContext_GetInputCount(context_, &input_count_));
  }

  size_t inputs_left() const { return input_count_ - next_input_; }

  Tensor input(const char* role) {
    Tensor tensor;
    tensor.role = role;
    const ort::Value* value = next_value();
    if (!value) tensor.refuse("is missing");

    ort::TypeAndShape* info;
    check(api_, api_.GetTensorTypeAndShape(value, &info));
    // These three only copy from `info`, and cannot fail.
    int type;
    api_.GetTensorElementType(info, &type);
    api_.GetDimensionsCount(info, &tensor.shape.rank);
    api_.GetDimensions(info, +tensor.shape.sizes, std::min(tensor.shape.rank, Shape::kMaxRank));
    api_.ReleaseTensorTypeAndShapeInfo(info);
    if (tensor.shape.rank > Shape::kMaxRank) tensor.refuse("has too many dimensions");
    tensor.type = static_cast<Type>(type);
    tensor.data = data_of(value);
    return tensor;
  }

  // A node leaves out the inputs that it lacks. Bit `place` of its attribute `absent` says so.
  std::optional<Tensor> optional(const char* role, int64_t absent, int place) {
    if (absent >> place & 1 || !inputs_left()) return std::nullopt;
    return input(role);
  }

  template <class T>
  const T* scalar(const char* role) {
    if (run_before_) {
      if (const void* data = data_of(next_value())) return static_cast<const T*>(data);
      --next_input_;  // It is empty.
    }
    const Tensor tensor = input(role);
    if (tensor.shape.size() != 1) tensor.refuse("must be a scalar, not " + tensor.shape.text());
    return tensor.as<T>();
  }

  // An output has the type that the graph declares for it, so that is checked too.
  void* output(Type type, const Shape& shape) {
    ort::Value* value = nullptr;
    check(api_,
          api_.KernelContext_GetOutput(context_, next_output_++, +shape.sizes, shape.rank, &value));
    if (run_before_) return data_of(value);
    ort::TypeAndShape* info;
    check(api_, api_.GetTensorTypeAndShape(value, &info));
    int declared;
    api_.GetTensorElementType(info, &declared);
    api_.ReleaseTensorTypeAndShapeInfo(info);
    if (declared != static_cast<int>(type)) {
      throw std::invalid_argument("output " + std::to_string(next_output_ - 1) +
                                  " is declared with the wrong element type");
    }
    return data_of(value);
  }

  template <class T>
  T* output(const Shape& shape) {
    return static_cast<T*>(output(sizeof(T) == 8 ? Type::kInt64 : Type::kFloat, shape));
  }

  Queue queue() {
    Queue queue{nullptr, parallel_for, this, threads_};
    if (backend::kOnGpu) {
      check(api_, api_.KernelContext_GetGPUComputeStream(context_, &queue.stream));
    }
    return queue;
  }

 private:
  const ort::Value* next_value() {
    const ort::Value* value = nullptr;
    if (inputs_left()) check(api_, api_.KernelContext_GetInput(context_, next_input_++, &value));
    return value;
  }

  void* data_of(const ort::Value* value) const {
    void* data;
    check(api_, api_.GetTensorMutableData(value, &data));
    return data;
  }

  static void parallel_for(void* self, void (*body)(void*, size_t), size_t total, void* data) {
    const Node& node = *static_cast<Node*>(self);
    check(node.api_,
          node.api_.KernelContext_ParallelFor(node.context_, body, total, size_t{0}, data));
  }

  const ort::Api& api_;
  ort::KernelContext* context_;
  bool run_before_;
  int threads_;
  size_t input_count_, next_input_ = 0, next_output_ = 0;
};

}  // namespace ort_optim
