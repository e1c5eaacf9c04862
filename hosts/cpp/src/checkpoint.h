// The bytes of a checkpoint: a safetensors file that ends with its own SHA-256.
#pragma once

#include "files.h"

namespace ort_optim::host {

struct Checkpoint {
  Json metadata;
  Values tensors;
};

// Its tensors are views of `file`, and may not be aligned. An error starts with "is" or "has".
Checkpoint read_checkpoint(const Value& file);

void write_checkpoint(const std::string& path, const Checkpoint& checkpoint);

}  // namespace ort_optim::host
