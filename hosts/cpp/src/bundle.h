// A bundle whose files match its manifest.
#pragma once

#include <optional>

#include "files.h"

namespace ort_optim::host {

struct Declared {
  const Type* type;
  Shape shape;
  std::string name;               // That of the weights, for their state too.
  std::optional<int64_t> offset;  // In the file of frozen weights.
  bool ranked = true;
};

struct Loss {
  std::string name, target, sample_weight;  // Empty where it has no such input.
};

class Bundle {
 public:
  explicit Bundle(const std::string& folder);

  const Value& file(const std::string& name) const;

  Json manifest;
  std::map<std::string, Declared> tensors, pending, data;
  std::vector<std::string> inputs, outputs, patterns;
  std::vector<Loss> losses;
  int64_t accumulate;
  bool skips;

 private:
  void read_files(const std::string& folder);
  void read_declarations();

  Values files_;
};

}  // namespace ort_optim::host
