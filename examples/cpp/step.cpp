// Steps a table in place with the fused kernels, changes the rate, and prints the table as JSON.
// docs/graphs.md has the commands that build and run it.
//
//   step graphs/rowwise_adagrad.sparse.onnx libort_optim_cpu.so

#include <onnxruntime_cxx_api.h>

#include <cstdint>
#include <iomanip>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

// A tensor over the caller's memory. Nothing is copied.
template <typename T>
Ort::Value view(T* data, const std::vector<int64_t>& shape) {
  size_t count = 1;
  for (int64_t size : shape) count *= static_cast<size_t>(size);
  const auto host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  return Ort::Value::CreateTensor(host, data, count, shape.data(), shape.size());
}

void print(float rate, const std::vector<float>& weights) {
  std::cout << std::setprecision(9) << R"({"rate":)" << rate << R"(,"weights":[)";
  for (size_t i = 0; i < weights.size(); ++i) std::cout << (i ? "," : "") << weights[i];
  std::cout << "]}\n";
}

void run(const char* graph, const char* library) {
  Ort::Env env;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(library);
  Ort::Session session(env, graph, options);

  constexpr int64_t rows = 4, dim = 2, entries = 3;
  std::vector<float> weights{1, 2, 3, 4, 5, 6, 7, 8};
  std::vector<float> sum(rows, 0.0f);
  std::vector<int64_t> indices{2, 0, 2};
  std::vector<float> values{1, -2, 0.5, 0.25, 3, 1};
  float learning_rate = 0;
  int64_t step = 1, status = 0;

  // Binding each output onto its input is what makes the step work in place.
  Ort::IoBinding binding(session);
  binding.BindInput("weights", view(weights.data(), {rows, dim}));
  binding.BindOutput("weights.new", view(weights.data(), {rows, dim}));
  binding.BindInput("weights.sum", view(sum.data(), {rows}));
  binding.BindOutput("weights.sum.new", view(sum.data(), {rows}));
  binding.BindInput("weights.grad.indices", view(indices.data(), {entries}));
  binding.BindInput("weights.grad.values", view(values.data(), {entries, dim}));
  binding.BindInput("learning_rate", view(&learning_rate, {}));
  binding.BindInput("step", view(&step, {}));
  binding.BindOutput("status", view(&status, {}));

  for (float rate : {0.1f, 0.1f, 0.5f}) {
    learning_rate = rate;
    session.Run(Ort::RunOptions(), binding);
    if (status != 0) throw std::runtime_error("step refused with status " + std::to_string(status));
    ++step;
    print(rate, weights);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: step GRAPH LIBRARY\n";
    return 2;
  }
  try {
    run(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
