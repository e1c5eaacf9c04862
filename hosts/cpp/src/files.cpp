#include "files.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

namespace ort_optim::host {
namespace {

constexpr int kDeepest = 32;
constexpr size_t kHighestRank = 64;

void require(bool done, const char* what, const std::string& path) {
  if (!done) throw std::system_error(errno, std::generic_category(), what + named(path));
}

struct Descriptor {
  const int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

bool synced(int descriptor) {
#ifdef F_FULLFSYNC  // On Apple's systems, `fsync` leaves the data in the drive's cache.
  if (fcntl(descriptor, F_FULLFSYNC) == 0) return true;
#endif
  return fsync(descriptor) == 0;
}

}  // namespace

Value mapped(const std::string& path) {
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  struct stat status;
  require(file.number >= 0 && fstat(file.number, &status) == 0, "cannot read ", path);
  if (!S_ISREG(status.st_mode)) throw Error(named(path) + " is not a file");
  const size_t size = status.st_size;
  if (!size) return zeros(type_of("uint8"), {0});
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file.number, 0);
  require(data != MAP_FAILED, "cannot read ", path);
  return {type_of("uint8"), {status.st_size}, data, {data, [size](void* at) { munmap(at, size); }}};
}

void replace_file(const std::string& path, const std::vector<std::string_view>& pieces) {
  const std::filesystem::path target =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  std::string draft = target.parent_path() / ".ort-optim-XXXXXX";
  const Descriptor file{mkstemp(draft.data())};
  require(file.number >= 0, "cannot write ", path);
  try {
    if (struct stat old; stat(target.c_str(), &old) == 0) {
      if (!S_ISREG(old.st_mode)) throw Error(named(path) + " is not a file");
      fchmod(file.number, old.st_mode & 0777);  // Not every file system allows it.
    }
    for (std::string_view left : pieces) {
      while (!left.empty()) {
        const ssize_t done =
            write(file.number, left.data(), std::min<size_t>(left.size(), 1 << 30));
        require(done >= 0 || errno == EINTR, "cannot write ", path);
        left.remove_prefix(std::max<ssize_t>(done, 0));
      }
    }
    require(synced(file.number) && rename(draft.c_str(), target.c_str()) == 0, "cannot write ",
            path);
  } catch (...) {
    unlink(draft.c_str());
    throw;
  }
  synced(Descriptor{open(target.parent_path().c_str(), O_RDONLY | O_CLOEXEC)}.number);
}

std::string sha256(const std::vector<std::string_view>& pieces) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> sum(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  std::string digest(32, '\0');
  bool done = sum && EVP_DigestInit_ex(sum.get(), EVP_sha256(), nullptr);
  for (const auto piece : pieces)
    done = done && EVP_DigestUpdate(sum.get(), piece.data(), piece.size());
  if (!done || !EVP_DigestFinal_ex(sum.get(), reinterpret_cast<uint8_t*>(digest.data()), nullptr)) {
    throw Error("OpenSSL cannot compute SHA-256");
  }
  return digest;
}

std::string hex(std::string_view bytes) {
  std::string text;
  for (const uint8_t byte : bytes) {
    for (const int digit : {byte >> 4, byte & 15}) text += "0123456789abcdef"[digit];
  }
  return text;
}

Json parsed(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (!in_string) depth += (c == '[' || c == '{') - (c == ']' || c == '}');
    if (depth > kDeepest || depth < 0) throw Error("its JSON is nested wrongly, or too deeply");
  }
  return Json::parse(text);
}

int64_t count_of(const Json& number, int64_t most) {
  if (!number.is_number_unsigned() || number.get<uint64_t>() > static_cast<uint64_t>(most)) {
    throw Error("a count is " + number.dump().substr(0, 40));
  }
  return number.get<int64_t>();
}

Shape shape_of(const Json& sizes) {
  if (!sizes.is_array() || sizes.size() > kHighestRank) throw Error("a shape is no list of sizes");
  Shape shape;
  for (const Json& size : sizes) shape.push_back(size.is_null() ? -1 : count_of(size));
  return shape;
}

}  // namespace ort_optim::host
