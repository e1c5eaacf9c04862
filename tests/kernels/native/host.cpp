// Plays ONNX Runtime's part for one run of a graph, where ORT itself cannot go: under
// AddressSanitizer, under qemu, and (built with -DON_GPU) on a GPU without onnxruntime-gpu.
//
//   host LIBRARY < commands > tensors
//
//   tensor NAME TYPE RANK SIZES... BYTES\n<data>     an input
//   output NAME TYPE                                 an output to allocate, to its exact size
//   alias NAME INPUT                                 an output bound onto an input
//   node OP N INPUTS... N OUTPUTS... N (ATTRIBUTE VALUE)...
//   lend N INPUTS...                                 as Python would, under the ticket 0
//   print NAME                                       write its data

#include <dlfcn.h>

#include <cstring>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "cpu/python.h"
#include "ort_api.h"

#ifdef ON_GPU
#include <cuda_runtime.h>
static cudaStream_t stream;
static void* allocate(size_t bytes) {
  void* data = nullptr;
  cudaMalloc(&data, bytes);
  return data;
}
static void transfer(void* target, const void* source, size_t bytes) {
  if (cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream)) abort();
  if (cudaStreamSynchronize(stream)) abort();
}
#else
static void* stream;
static void* allocate(size_t bytes) { return malloc(bytes); }
static void transfer(void* target, const void* source, size_t bytes) {
  if (bytes) memcpy(target, source, bytes);
}
#endif

using namespace ort_optim::ort;

struct ort_optim::ort::Value {
  int type;
  std::vector<int64_t> shape;
  size_t bytes;
  void* data;
};
struct ort_optim::ort::KernelInfo : std::map<std::string, std::string> {};
struct ort_optim::ort::KernelContext {
  std::vector<Value*> inputs, outputs;
};

static std::map<std::string, const CustomOp*> operators;
static std::map<std::string, Value> values;

static const Value& described(const TypeAndShape* info) {
  return *reinterpret_cast<const Value*>(info);
}

namespace entry {
// Any error ends the run.
Status* CreateStatus(int, const char* message) {
  std::cerr << message << "\n";
  _Exit(2);
}
// The only error that is returned.
Status* const kMissing = reinterpret_cast<Status*>(&values);
const char* GetErrorMessage(const Status*) { return "No attribute with name"; }
void ReleaseStatus(Status*) {}
Status* CreateCustomOpDomain(const char*, Domain** domain) { return *domain = nullptr, nullptr; }
Status* CustomOpDomain_Add(Domain*, const CustomOp* op) {
  return operators[op->name(op)] = op, nullptr;
}
Status* AddCustomOpDomain(SessionOptions*, Domain*) { return nullptr; }

Status* GetTensorMutableData(const Value* value, void** data) {
  return *data = value->data, nullptr;
}
Status* GetTensorTypeAndShape(const Value* value, TypeAndShape** info) {
  return *info = (TypeAndShape*)value, nullptr;
}
void ReleaseTensorTypeAndShapeInfo(TypeAndShape*) {}
Status* GetTensorElementType(const TypeAndShape* info, int* type) {
  return *type = described(info).type, nullptr;
}
Status* GetDimensionsCount(const TypeAndShape* info, size_t* rank) {
  return *rank = described(info).shape.size(), nullptr;
}
Status* GetDimensions(const TypeAndShape* info, int64_t* sizes, size_t rank) {
  return std::copy(described(info).shape.begin(), described(info).shape.begin() + rank, sizes),
         nullptr;
}

Status* KernelInfoGetAttribute_float(const KernelInfo* info, const char* name, float* value) {
  if (!info->count(name)) return kMissing;
  return *value = std::stof(info->at(name)), nullptr;
}
Status* KernelInfoGetAttribute_int64(const KernelInfo* info, const char* name, int64_t* value) {
  if (!info->count(name)) return kMissing;
  return *value = std::stoll(info->at(name)), nullptr;
}
Status* KernelInfoGetAttribute_string(const KernelInfo* info, const char* name, char* value,
                                      size_t*) {
  if (!info->count(name)) return kMissing;
  return strcpy(value, info->at(name).c_str()), nullptr;
}

Status* KernelContext_GetInputCount(const KernelContext* context, size_t* count) {
  return *count = context->inputs.size(), nullptr;
}
Status* KernelContext_GetInput(const KernelContext* context, size_t i, const Value** value) {
  return *value = context->inputs.at(i), nullptr;
}
Status* KernelContext_GetOutput(KernelContext* context, size_t i, const int64_t* sizes, size_t rank,
                                Value** value) {
  Value& output = *(*value = context->outputs.at(i));
  if (output.data) return nullptr;
  output.shape.assign(sizes, sizes + rank);
  output.bytes = output.type == 7 ? 8 : output.type == 1 ? 4 : 2;
  for (int64_t size : output.shape) output.bytes *= size;
  output.data = allocate(output.bytes);
  // NaNs and negative indices, to expose a read of anything that was not written.
  transfer(output.data, std::string(output.bytes, '\xff').data(), output.bytes);
  return nullptr;
}
Status* KernelContext_GetGPUComputeStream(const KernelContext*, void** result) {
  return *result = stream, nullptr;
}
Status* KernelContext_ParallelFor(const KernelContext*, void (*body)(void*, size_t), size_t total,
                                  size_t, void* data) {
  while (total) body(data, --total);
  return nullptr;
}
}  // namespace entry

template <class T = std::string>
static T next() {
  T item;
  std::cin >> item;
  return item;
}

static void run_node(const Api& api) {
  const CustomOp* op = operators.at(next());
  KernelContext context;
  KernelInfo info;
  for (int n = next<int>(); n--;) context.inputs.push_back(&values.at(next()));
  for (int n = next<int>(); n--;) context.outputs.push_back(&values.at(next()));
  for (int n = next<int>(); n--;) std::cin >> info[next()];
  void* kernel;
  op->create(op, &api, &info, &kernel);
  op->compute(kernel, &context);
  op->destroy(kernel);
}

static void read_tensor(Value& value) {
  value.type = next<int>();
  for (int rank = next<int>(); rank--;) value.shape.push_back(next<int64_t>());
  std::string data(value.bytes = next<size_t>(), 0);
  std::cin.ignore().read(data.data(), value.bytes);
  transfer(value.data = allocate(value.bytes), data.data(), value.bytes);
}

static void lend(void* library) {
  using ort_optim::cpu::Python;
  std::vector<Value*> list(next<size_t>());
  for (Value*& value : list) value = &values.at(next());
  Python python{};
  python.item_of_list = [](void* own, intptr_t i) -> void* { return static_cast<Value**>(own)[i]; };
  python.view = [](void* own, Python::View* view, int) {
    Value& value = *static_cast<Value*>(own);
    view->data = value.data, view->bytes = value.bytes, view->item_size = value.type == 7 ? 8 : 4;
    view->rank = value.shape.size(), view->shape = value.shape.data();
    return 0;
  };
  python.release = [](Python::View*) {};
  using Lend = int64_t(const Python*, int64_t, void*, int64_t, const uint64_t*, int64_t);
  reinterpret_cast<Lend*>(dlsym(library, "ort_optim_lend"))(&python, 0, list.data(), list.size(),
                                                            nullptr, 0);
}

int main(int, char** arguments) {
  std::ios::sync_with_stdio(false);
#ifdef ON_GPU
  if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)) return 3;
#endif
  static Api api;
#define INSTALL(position, name, Result, ...) \
  api.entries[position] =                    \
      reinterpret_cast<Api::Entry>(static_cast<Result (*)(__VA_ARGS__)>(entry::name));
  ORT_OPTIM_API(INSTALL)
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) entry::CreateStatus(0, dlerror());
  const ApiBase base{[](uint32_t) -> const Api* { return &api; }, nullptr};
  reinterpret_cast<Status* (*)(void*, const ApiBase*)>(dlsym(library, "RegisterCustomOps"))(nullptr,
                                                                                            &base);

  for (std::string command; std::cin >> command;) {
    if (command == "node" || command == "lend") {
      command == "node" ? run_node(api) : lend(library);
      continue;
    }
    Value& value = values[next()];
    if (command == "tensor") read_tensor(value);
    if (command == "output") value.type = next<int>();
    if (command == "alias") value = values.at(next());
    if (command == "print") {
      std::string data(value.bytes, 0);
      transfer(data.data(), value.data, value.bytes);
      std::cout << data;
    }
  }
}
