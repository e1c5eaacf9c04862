// Files, their checksums, and JSON from them.
#pragma once

#include <nlohmann/json.hpp>

#include "value.h"

namespace ort_optim::host {

using Json = nlohmann::json;

// A file's bytes, of which only the pages in use take memory. A write does not reach the file.
Value mapped(const std::string& path);

// Write these pieces so that a crash leaves the old file or the new.
void replace_file(const std::string& path, const std::vector<std::string_view>& pieces);

// The 32 bytes of the SHA-256 of these pieces, one after another.
std::string sha256(const std::vector<std::string_view>& pieces);
std::string hex(std::string_view bytes);

// It refuses nesting that would overflow the stack later.
Json parsed(std::string_view text);

int64_t count_of(const Json& number, int64_t most = int64_t{1} << 62);

// With -1 for null.
Shape shape_of(const Json& sizes);

}  // namespace ort_optim::host
