// Make the calls in a JSON file through the C interface, and print what each gives.
// tests/hosts/calls.py describes them.

#include <fstream>
#include <iostream>
#include <list>
#include <nlohmann/json.hpp>

#include "ort_optim.h"

namespace {

using Json = nlohmann::json;

OrtOptimTrainer* trainer = nullptr;
std::list<std::vector<int64_t>> shapes;
std::list<std::vector<uint8_t>> contents;

void check(int status) {
  if (status) throw std::runtime_error(ort_optim_last_error());
}

const char* text(const Json& call, const char* key) {
  return call.contains(key) ? call[key].get_ref<const std::string&>().c_str() : nullptr;
}

OrtOptimTensor tensor(const Json& given) {
  const auto& shape = shapes.emplace_back(given["shape"].get<std::vector<int64_t>>());
  const auto& bytes = contents.emplace_back(given["bytes"].get<std::vector<uint8_t>>());
  const auto rank = static_cast<int32_t>(shape.size());
  return {text(given, "name"), given["type"], rank, shape.data(), bytes.data(), bytes.size()};
}

std::vector<OrtOptimTensor> tensors(const Json& call, const char* key) {
  std::vector<OrtOptimTensor> all;
  for (size_t i = 0; call.contains(key) && i < call[key].size(); ++i)
    all.push_back(tensor(call[key][i]));
  return all;
}

Json shown(const OrtOptimTensor& value) {
  const auto* data = static_cast<const uint8_t*>(value.data);
  return {{"type", value.type},
          {"shape", std::vector<int64_t>(value.shape, value.shape + value.rank)},
          {"bytes", std::vector<uint8_t>(data, data + value.bytes)}};
}

Json made(const Json& call) {
  const std::string name = call["call"];
  const auto inputs = tensors(call, "inputs"), targets = tensors(call, "target");
  const auto weights = tensors(call, "sample_weight");
  const OrtOptimBatch batch{inputs.data(),  inputs.size(),  targets.data(),
                            targets.size(), weights.data(), weights.size()};
  const char *path = text(call, "path"), *group = text(call, "group");
  const int32_t flags = call.value("weights_only", false) * ORT_OPTIM_WEIGHTS_ONLY |
                        call.value("slow", false) * ORT_OPTIM_SLOW;
  float loss;
  double rate;
  int32_t applied;
  int64_t steps, skipped;
  OrtOptimTensor result;
  if (name == "step") return check(ort_optim_step(trainer, &batch, &loss)), loss;
  if (name == "evaluate") return check(ort_optim_evaluate(trainer, &batch, &loss)), loss;
  if (name == "apply") return check(ort_optim_apply(trainer, &applied)), applied != 0;
  if (name == "get_rate") return check(ort_optim_get_learning_rate(trainer, group, &rate)), rate;
  if (name == "counts") {
    return check(ort_optim_get_counts(trainer, &steps, &skipped)), Json::array({steps, skipped});
  }
  if (name == "predict") {
    return check(ort_optim_predict(trainer, &batch, text(call, "output"), &result)), shown(result);
  }
  if (name == "weights") {
    Json all;
    for (size_t i = 0; const char* own = ort_optim_weight_name(trainer, i); ++i) {
      check(ort_optim_get_weights(trainer, own, &result));
      all[own] = shown(result);
    }
    return all;
  }
  if (name == "open") {
    ort_optim_close(trainer);
    check(ort_optim_open(path, 2, &trainer));
  }
  if (name == "set_rate") check(ort_optim_set_learning_rate(trainer, group, call["rate"]));
  if (name == "set_weights") check(ort_optim_set_weights(trainer, &inputs.at(0)));
  if (name == "save") check(ort_optim_save(trainer, path, flags));
  if (name == "load") check(ort_optim_load(trainer, path, flags));
  if (name == "export") check(ort_optim_export(trainer, path, flags));
  return nullptr;
}

}  // namespace

int main(int, char** arguments) {
  Json results = Json::array();
  for (const Json& call : Json::parse(std::ifstream(arguments[1]))) {
    try {
      results.push_back(made(call));
    } catch (const std::runtime_error& error) {
      results.push_back({{"error", error.what()}});
    }
  }
  ort_optim_close(trainer);
  std::cout << results.dump(-1, ' ', false, Json::error_handler_t::replace);
}
