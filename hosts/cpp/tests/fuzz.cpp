// Feed the readers mutated manifests and checkpoints, with their checksums put right.
//
//   fuzz BUNDLE CHECKPOINT SEED ROUNDS
//
// It overwrites the bundle's manifest, and prints how many of each were accepted.

#include <openssl/sha.h>

#include <cstring>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "ort_optim.h"

namespace {

using Json = nlohmann::json;

std::mt19937_64 chance;
size_t below(size_t n) { return chance() % n; }

std::string read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string sha256(const std::string& bytes) {
  std::string sum(32, '\0');
  SHA256(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(),
         reinterpret_cast<uint8_t*>(sum.data()));
  return sum;
}

// Change one value, at any depth.
void mutate(Json& value) {
  static const Json odd = Json::parse(R"([null, true, -1, 0, 1, 3, 64, 0.5, 1e300, 2147483648,
      4611686018427387904, 18446744073709551615, "", "weights", "int64", "bfloat16", "I64",
      "frozen.bin", "params/head", "../x", [], {}, [0], [null], [1099511627776, 1099511627776]])");
  if (value.is_structured() && !value.empty() && below(12)) {
    const auto chosen = std::next(value.begin(), below(value.size()));
    if (below(12)) return mutate(*chosen);
    value.erase(chosen);
  } else if (value.is_number_unsigned() && below(2)) {
    value = value.get<uint64_t>() + below(17) - 8;
  } else {
    value = odd[below(odd.size())];
  }
}

void damage(std::string& bytes) {
  if (below(6)) return;
  bytes[below(bytes.size())] = static_cast<char>(chance());
  if (!below(4)) bytes.resize(below(bytes.size()));
  if (!below(8)) bytes.insert(below(bytes.size() + 1), 5000, '[');
}

std::string mutated_manifest(Json manifest) {
  manifest.erase("sha256");
  for (size_t n = below(3) + 1; n--;)
    mutate(below(3) || !manifest.is_object() ? manifest : manifest["tensors"]);
  std::string rest = manifest.dump().substr(1) + " ", text = "{\"sha256\": \"";
  damage(rest);
  for (const uint8_t byte : sha256(rest))
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  return text + "\"," + rest;
}

std::string mutated_checkpoint(const std::string& file) {
  uint64_t length;
  std::memcpy(&length, file.data(), 8);
  Json header = Json::parse(file.substr(8, length));
  const std::string data = file.substr(8 + length, file.size() - 40 - length);
  if (below(2)) {
    Json& text = header["__metadata__"]["optimizer"];
    Json metadata = Json::parse(text.get<std::string>());
    mutate(metadata);
    text = metadata.dump();
  } else {
    mutate(header);
  }
  length = header.dump().size();
  std::string bytes = std::string(reinterpret_cast<char*>(&length), 8) + header.dump() + data;
  damage(bytes);
  return bytes + sha256(bytes);
}

// Whatever was accepted must be safe to use.
void use(OrtOptimTrainer* trainer, const std::string& scratch) {
  double rate;
  ort_optim_get_learning_rate(trainer, nullptr, &rate);
  ort_optim_save(trainer, scratch.c_str(), 0);
  ort_optim_export(trainer, scratch.c_str(), below(2) * ORT_OPTIM_SLOW);
}

}  // namespace

int main(int, char** arguments) {
  const std::string folder = arguments[1], scratch = folder + "/scratch";
  const std::string checkpoint = read(arguments[2]);
  const Json manifest = Json::parse(read(folder + "/manifest.json"));
  chance.seed(std::stoul(arguments[3]));
  OrtOptimTrainer *sound, *opened;
  if (ort_optim_open(folder.c_str(), 1, &sound)) return std::cerr << ort_optim_last_error(), 1;
  int bundles = 0, checkpoints = 0;
  for (int round = std::stoi(arguments[4]); round--;) {
    std::ofstream(folder + "/manifest.json", std::ios::binary) << mutated_manifest(manifest);
    if (!ort_optim_open(folder.c_str(), 1, &opened)) ++bundles, use(opened, scratch);
    ort_optim_close(opened);
    for (int i = 0; i < 8; ++i) {
      std::ofstream(scratch, std::ios::binary) << mutated_checkpoint(checkpoint);
      if (!ort_optim_load(sound, scratch.c_str(), !below(4))) ++checkpoints, use(sound, scratch);
    }
  }
  ort_optim_close(sound);
  std::cout << bundles << " " << checkpoints << "\n";
}
