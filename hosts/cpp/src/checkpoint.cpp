#include "checkpoint.h"

#include <algorithm>
#include <cstring>

namespace ort_optim::host {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

constexpr int kVersion = 3;
constexpr size_t kLengthBytes = 8, kChecksumBytes = 32, kLongestHeader = 1 << 26;

template <class Read>
auto well_formed(Read read) {
  try {
    return read();
  } catch (const std::exception& error) {
    throw Error(std::string("is corrupted: its header is malformed (") + error.what() + ")");
  }
}

// The tensors in the file's order, without their data. `end` is where the last one ends.
std::vector<std::pair<std::string, Value>> located(const Json& header, size_t& end) {
  std::multimap<int64_t, std::string> starts;
  for (const auto& [key, entry] : header.items()) {
    if (key != "__metadata__") starts.emplace(count_of(entry.at("data_offsets").at(0)), key);
  }
  std::vector<std::pair<std::string, Value>> tensors;
  for (const auto& [start, key] : starts) {
    const Json& entry = header.at(key);
    const Value value{
        type_of(entry.at("dtype").get<std::string>()), shape_of(entry.at("shape")), {}, {}};
    if (!value.bytes() || entry.at("data_offsets") != Json::array({end, end + value.bytes()})) {
      throw Error("the shape and the offsets of " + named(key) + " disagree");
    }
    end = count_of(entry.at("data_offsets").at(1));
    tensors.emplace_back(key, value);
  }
  return tensors;
}

}  // namespace

Checkpoint read_checkpoint(const Value& file) {
  const std::string_view bytes = file.view();
  if (bytes.size() <= kLengthBytes) throw Error("is truncated: it has no header");
  uint64_t length;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > kLongestHeader || bytes[kLengthBytes] != '{') {
    throw Error("is corrupted, or not a checkpoint: it has no safetensors header");
  }
  size_t start = kLengthBytes + length, end = 0;
  if (start > bytes.size()) throw Error("is truncated or corrupted: it ends inside its header");
  const Json header = well_formed([&] { return parsed(bytes.substr(kLengthBytes, length)); });
  const int64_t version = well_formed([&] {
    const Json& marks = header.at("__metadata__");
    if (marks.at("format") != "ort-optim") throw Error("it is not of ort-optim");
    return count_of(parsed(marks.at("format_version").get<std::string>()));
  });
  if (version > kVersion) {
    throw Error("has the newer format version " + std::to_string(version) +
                ", and this release reads up to " + std::to_string(kVersion) +
                "; upgrade ort-optim");
  }
  auto tensors = well_formed([&] { return located(header, end); });
  if (bytes.size() != start + end) {
    throw Error((bytes.size() < start + end ? "is truncated" : "is corrupted") +
                (": it has " + std::to_string(bytes.size())) + " bytes, and should have " +
                std::to_string(start + end));
  }
  const size_t summed = bytes.size() - kChecksumBytes;
  if (end < kChecksumBytes || sha256({bytes.substr(0, summed)}) != bytes.substr(summed)) {
    throw Error("is corrupted: its contents do not match its checksum");
  }
  Checkpoint checkpoint;
  checkpoint.metadata = well_formed(
      [&] { return parsed(header.at("__metadata__").at("optimizer").get<std::string>()); });
  for (auto& [key, value] : tensors) {
    value.data = static_cast<char*>(file.data) + start;
    value.owner = file.owner;
    start += value.bytes();
    checkpoint.tensors.emplace(key, value);
  }
  return checkpoint;
}

void write_checkpoint(const std::string& path, const Checkpoint& checkpoint) {
  const Json& metadata = checkpoint.metadata;
  const bool is_plain = !metadata.contains("sections") && !metadata.contains("weights_only");
  Json header = {{"__metadata__",
                  {{"format", "ort-optim"},
                   {"format_version", is_plain ? "1" : "2"},
                   {"optimizer", metadata.dump()}}}};
  std::vector<std::string_view> pieces(2);
  size_t end = 0;
  const auto describe = [&](const std::string& key, const char* type, const Shape& shape,
                            size_t size) {
    header[key] = {{"dtype", type}, {"shape", shape}, {"data_offsets", {end, end + size}}};
    end += size;
  };
  for (const size_t width : {8, 4, 2, 1}) {  // Widest first, which keeps every tensor aligned.
    for (const auto& [key, value] : checkpoint.tensors) {
      if (value.type->size != width || !value.bytes()) continue;
      describe(key, value.type->stored, value.shape, value.bytes());
      pieces.push_back(value.view());
    }
  }
  describe("sha256", "U8", {kChecksumBytes}, kChecksumBytes);
  std::string text = header.dump();
  text.append(-text.size() % 8, ' ');
  const uint64_t length = text.size();
  pieces[0] = {reinterpret_cast<const char*>(&length), kLengthBytes};
  pieces[1] = text;
  const std::string checksum = sha256(pieces);
  pieces.push_back(checksum);
  replace_file(path, pieces);
}

}  // namespace ort_optim::host
