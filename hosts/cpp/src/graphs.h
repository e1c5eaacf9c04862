// Run a bundle's graphs. Each reads and writes values by the keys that the manifest gives.
#pragma once

#include <functional>

#include "bundle.h"

namespace ort_optim::host {

class Graphs {
 public:
  using Lookup = std::function<Value(const std::string&)>;

  Graphs(const Bundle& bundle, int threads);
  ~Graphs();

  // The manifest's entry for a role such as "step", or for "schedule".
  const Json& described(const std::string& role) const;

  // An output whose key `onto` gives a value for is written there. A session opens at its first
  // run.
  Values run(const std::string& role, const Lookup& given, const Lookup& onto = nullptr);

 private:
  struct Session;
  std::unique_ptr<Session> opened(const std::string& role) const;
  [[noreturn]] void explain(const std::string& failure) const;

  const Bundle& bundle_;
  const int threads_;
  std::map<std::string, std::unique_ptr<Session>> sessions_;
};

}  // namespace ort_optim::host
