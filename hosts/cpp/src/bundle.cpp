#include "bundle.h"

namespace ort_optim::host {
namespace {

constexpr int64_t kVersion = 1;
// The manifest starts with the checksum of the rest: {"sha256": "...",
constexpr size_t kChecksumStart = 12, kChecksumLength = 64, kRest = 78;

Json checked_manifest(const std::string& path) {
  const Value file = mapped(path);
  const std::string_view text = file.view();
  Json manifest;
  int64_t version;
  try {
    manifest = parsed(text);
    if (manifest.at("format") != "ort-optim bundle") throw Error("it is of another format");
    version = count_of(manifest.at("version"));
  } catch (const std::exception& error) {
    throw Error(named(path) + " is truncated or corrupted: " + error.what());
  }
  if (version > kVersion) {
    throw Error("the bundle has the newer format version " + std::to_string(version) +
                ", and this release reads up to " + std::to_string(kVersion) +
                "; upgrade ort-optim");
  }
  if (text.size() < kRest ||
      hex(sha256({text.substr(kRest)})) != text.substr(kChecksumStart, kChecksumLength)) {
    throw Error(named(path) + " is corrupted: it does not match its checksum");
  }
  return manifest;
}

Declared declared(const Json& entry) {
  const Json& sizes = entry.at("shape");
  Declared own{type_of(entry.at("dtype").get<std::string>()), {}, entry.value("name", ""), {}};
  if ((own.ranked = !sizes.is_null())) own.shape = shape_of(sizes);
  if (entry.contains("offset")) own.offset = count_of(entry.at("offset"));
  return own;
}

}  // namespace

Bundle::Bundle(const std::string& folder) : manifest(checked_manifest(folder + "/manifest.json")) {
  read_files(folder);
  read_declarations();
}

const Value& Bundle::file(const std::string& name) const {
  const auto found = files_.find(name);
  if (found == files_.end()) throw Error("the bundle is corrupted: it does not list " + name);
  return found->second;
}

void Bundle::read_files(const std::string& folder) {
  for (const auto& [name, entry] : manifest.at("files").items()) {
    if (name.find('/') != name.npos) throw Error("the bundle names a file outside it, " + name);
    const std::string path = folder + "/" + name;
    const Value& file = files_[name] = mapped(path);
    const size_t size = count_of(entry.at("size"));
    if (file.bytes() != size) {
      throw Error(named(path) + (file.bytes() < size ? " is truncated" : " is corrupted") +
                  ": it has " + std::to_string(file.bytes()) + " bytes, and should have " +
                  std::to_string(size));
    }
    if (hex(sha256({file.view()})) != entry.at("sha256")) {
      throw Error(named(path) + " is corrupted: it does not match its checksum");
    }
  }
}

void Bundle::read_declarations() {
  for (const auto& [key, entry] : manifest.at("tensors").items()) {
    (starts_with(key, "pending/") ? pending : tensors).emplace(key, declared(entry));
  }
  for (const auto& [name, entry] : manifest.at("data").items()) data.emplace(name, declared(entry));
  manifest.at("inputs").get_to(inputs);
  manifest.at("outputs").get_to(outputs);
  for (const Json& loss : manifest.at("losses")) {
    const auto name = [&](const char* role) {
      return loss.at(role).is_null() ? "" : loss.at(role).get<std::string>();
    };
    losses.push_back({name("name"), name("target"), name("sample_weight")});
  }
  const Json& start = manifest.at("checkpoint");
  for (const Json& group : start.at("groups")) patterns.push_back(group.at("pattern"));
  accumulate = count_of(manifest.at("accumulate"));
  skips = start.at("nonfinite") == "skip";
}

}  // namespace ort_optim::host
