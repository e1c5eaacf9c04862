// The part of ONNX Runtime's C API that the operators use.
//
// No ORT wheel ships headers. The API is an append-only table of function pointers, so each entry
// is named here by its position; tests/kernels/test_native.py checks them against ORT's own header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ort_optim::ort {

constexpr uint32_t kApiVersion = 18;
constexpr int kVariadic = 2;

struct Status;
struct SessionOptions;
struct Domain;
struct Value;
struct TypeAndShape;
struct KernelInfo;
struct KernelContext;
struct Api;

struct ApiBase {
  const Api* (*get_api)(uint32_t version);
  const char* (*version_string)();
};

struct CustomOp {
  uint32_t version;
  void* create_without_status;
  const char* (*name)(const CustomOp*);
  const char* (*provider)(const CustomOp*);
  int (*input_type)(const CustomOp*, size_t);
  size_t (*input_count)(const CustomOp*);
  int (*output_type)(const CustomOp*, size_t);
  size_t (*output_count)(const CustomOp*);
  void* compute_without_status;
  void (*destroy)(void* kernel);
  int (*input_characteristic)(const CustomOp*, size_t);
  int (*output_characteristic)(const CustomOp*, size_t);
  int (*input_memory_type)(const CustomOp*, size_t);
  int (*variadic_input_min_arity)(const CustomOp*);
  int (*variadic_input_homogeneous)(const CustomOp*);
  int (*variadic_output_min_arity)(const CustomOp*);
  int (*variadic_output_homogeneous)(const CustomOp*);
  Status* (*create)(const CustomOp*, const Api*, const KernelInfo*, void** kernel);
  Status* (*compute)(void* kernel, KernelContext*);
  void* infer_output_shape;
  int (*start_version)(const CustomOp*);
  int (*end_version)(const CustomOp*);
  void* aliasing[4];
};

// X(position, name, result, parameters...)
#define ORT_OPTIM_API(X)                                                                           \
  X(0, CreateStatus, Status*, int, const char*)                                                    \
  X(2, GetErrorMessage, const char*, const Status*)                                                \
  X(26, CreateCustomOpDomain, Status*, const char*, Domain**)                                      \
  X(27, CustomOpDomain_Add, Status*, Domain*, const CustomOp*)                                     \
  X(28, AddCustomOpDomain, Status*, SessionOptions*, Domain*)                                      \
  X(51, GetTensorMutableData, Status*, const Value*, void**)                                       \
  X(60, GetTensorElementType, Status*, const TypeAndShape*, int*)                                  \
  X(61, GetDimensionsCount, Status*, const TypeAndShape*, size_t*)                                 \
  X(62, GetDimensions, Status*, const TypeAndShape*, int64_t*, size_t)                             \
  X(65, GetTensorTypeAndShape, Status*, const Value*, TypeAndShape**)                              \
  X(85, KernelInfoGetAttribute_float, Status*, const KernelInfo*, const char*, float*)             \
  X(86, KernelInfoGetAttribute_int64, Status*, const KernelInfo*, const char*, int64_t*)           \
  X(87, KernelInfoGetAttribute_string, Status*, const KernelInfo*, const char*, char*, size_t*)    \
  X(88, KernelContext_GetInputCount, Status*, const KernelContext*, size_t*)                       \
  X(90, KernelContext_GetInput, Status*, const KernelContext*, size_t, const Value**)              \
  X(91, KernelContext_GetOutput, Status*, KernelContext*, size_t, const int64_t*, size_t, Value**) \
  X(93, ReleaseStatus, void, Status*)                                                              \
  X(99, ReleaseTensorTypeAndShapeInfo, void, TypeAndShape*)                                        \
  X(193, KernelContext_GetGPUComputeStream, Status*, const KernelContext*, void**)                 \
  X(274, KernelContext_ParallelFor, Status*, const KernelContext*, void (*)(void*, size_t),        \
    size_t, size_t, void*)

struct Api {
  using Entry = void (*)();
  Entry entries[275];

#define ORT_OPTIM_CALL(position, name, Result, ...)                                    \
  template <class... Arguments>                                                        \
  Result name(Arguments... arguments) const {                                          \
    return reinterpret_cast<Result (*)(__VA_ARGS__)>(entries[position])(arguments...); \
  }
  ORT_OPTIM_API(ORT_OPTIM_CALL)
#undef ORT_OPTIM_CALL
};

}  // namespace ort_optim::ort
