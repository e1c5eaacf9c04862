#include "graphs.h"

#include <onnxruntime_c_api.h>

#include <thread>

#include "cpu/parallel.h"

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions*, const OrtApiBase*);
extern "C" const char* ort_optim_variant();

namespace ort_optim::host {
namespace {

constexpr uint32_t kApiVersion = 18;

const OrtApi& api() {
  static const OrtApi* const found = OrtGetApiBase()->GetApi(kApiVersion);
  if (!found) throw Error("this ONNX Runtime is too old");
  return *found;
}

void check(OrtStatus* status) {
  if (!status) return;
  const std::shared_ptr<OrtStatus> held(status, api().ReleaseStatus);
  throw Error(api().GetErrorMessage(status));
}

// `make` fills in a pointer.
template <class T, class Make>
std::shared_ptr<T> owned(void (*release)(T*), Make make) {
  T* made;
  check(make(&made));
  return {made, release};
}

// Both last as long as the process, since an app may use ONNX Runtime until it exits.
const OrtEnv* environment() {
  static const OrtEnv* const shared = [] {
    OrtEnv* made;
    check(api().CreateEnv(ORT_LOGGING_LEVEL_WARNING, "ort-optim", &made));
    return made;
  }();
  return shared;
}

const OrtMemoryInfo* on_the_host() {
  static const OrtMemoryInfo* const shared = [] {
    OrtMemoryInfo* made;
    check(api().CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &made));
    return made;
  }();
  return shared;
}

std::shared_ptr<OrtValue> wrapped(const Value& value) {
  return owned<OrtValue>(api().ReleaseValue, [&](OrtValue** made) {
    return api().CreateTensorWithDataAsOrtValue(
        on_the_host(), value.data, value.bytes(), value.shape.data(), value.shape.size(),
        static_cast<ONNXTensorElementDataType>(value.type->code), made);
  });
}

Value unwrapped(const std::shared_ptr<OrtValue>& tensor) {
  const auto info = owned<OrtTensorTypeAndShapeInfo>(
      api().ReleaseTensorTypeAndShapeInfo,
      [&](auto** made) { return api().GetTensorTypeAndShape(tensor.get(), made); });
  ONNXTensorElementDataType code;
  size_t rank;
  check(api().GetTensorElementType(info.get(), &code));
  check(api().GetDimensionsCount(info.get(), &rank));
  Value value{type_of(code), Shape(rank), nullptr, tensor};
  check(api().GetDimensions(info.get(), value.shape.data(), rank));
  check(api().GetTensorMutableData(tensor.get(), &value.data));
  return value;
}

// The text between two marks, or up to the end without a second.
std::optional<std::string> between(const std::string& text, std::string_view from,
                                   std::string_view to = {}) {
  size_t start = text.find(from);
  if (start == text.npos) return {};
  start += from.size();
  return text.substr(start, to.empty() ? text.npos : text.find(to, start) - start);
}

struct Edges {
  std::vector<const char*> names;
  std::vector<std::string> keys;

  // It refers to the manifest.
  explicit Edges(const Json& entries) {
    for (const auto& [name, key] : entries.get_ref<const Json::object_t&>()) {
      names.push_back(name.c_str());
      keys.push_back(key);
    }
  }
};

}  // namespace

struct Graphs::Session {
  Edges inputs, outputs;
  std::shared_ptr<OrtSession> session;
};

Graphs::Graphs(const Bundle& bundle, int threads) : bundle_(bundle), threads_(threads) {}
Graphs::~Graphs() = default;

const Json& Graphs::described(const std::string& role) const {
  if (role == "schedule") return bundle_.manifest.at(role);
  // Only with those instructions are our matrix products known to be faster than ONNX Runtime's.
  const bool wide = ort_optim_variant() && starts_with(ort_optim_variant(), "avx");
  return bundle_.manifest.at("graphs").at(wide ? "avx" : "native").at(role);
}

std::unique_ptr<Graphs::Session> Graphs::opened(const std::string& role) const {
  const Json& graph = described(role);
  const OrtEnv* env = environment();
  const auto held =
      owned<OrtSessionOptions>(api().ReleaseSessionOptions, api().CreateSessionOptions);
  OrtSessionOptions* options = held.get();
  check(api().SetIntraOpNumThreads(options, role == "schedule" ? 1 : threads_));
  check(api().SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL));
  // ONNX Runtime would keep a memory plan for every batch size that it meets.
  check(api().DisableMemPattern(options));
  check(api().AddSessionConfigEntry(options, "session.force_spinning_stop", "1"));
  // It moves a Pad's zeros into a pool's own padding, which a pool may leave out.
  check(api().AddSessionConfigEntry(options, "optimization.disable_specified_optimizers",
                                    "Pad_Fusion"));
  check(RegisterCustomOps(options, OrtGetApiBase()));
  cpu::usual_workers = threads_ ? threads_ : std::max(1u, std::thread::hardware_concurrency());
  const Value& model = bundle_.file(graph.at("file"));
  const auto session = owned<OrtSession>(api().ReleaseSession, [&](OrtSession** made) {
    return api().CreateSessionFromArray(env, model.data, model.bytes(), options, made);
  });
  return std::make_unique<Session>(
      Session{Edges(graph.at("inputs")), Edges(graph.at("outputs")), session});
}

Values Graphs::run(const std::string& role, const Lookup& given, const Lookup& onto) {
  std::unique_ptr<Session>& graph = sessions_[role];
  if (!graph) graph = opened(role);
  const auto& [inputs, outputs, session] = *graph;
  std::vector<std::shared_ptr<void>> held;
  const auto bound = [&](const Value& value) {
    held.push_back(value.owner);
    return static_cast<OrtValue*>(held.emplace_back(wrapped(value)).get());
  };
  std::vector<OrtValue*> feeds, fetches;
  for (const std::string& key : inputs.keys) feeds.push_back(bound(given(key)));
  for (const std::string& key : outputs.keys) {
    const Value place = onto ? onto(key) : Value{};
    fetches.push_back(place.type ? bound(place) : nullptr);
  }
  const std::vector<OrtValue*> placed = fetches;
  try {
    check(api().Run(session.get(), nullptr, inputs.names.data(), feeds.data(), feeds.size(),
                    outputs.names.data(), fetches.size(), fetches.data()));
  } catch (const Error& error) {
    explain(error.what());
  }
  std::map<std::string, std::shared_ptr<OrtValue>> made;
  for (size_t i = 0; i < fetches.size(); ++i) {
    if (!placed[i]) made[outputs.keys[i]].reset(fetches[i], api().ReleaseValue);
  }
  Values results;
  for (const auto& [key, tensor] : made) results.emplace(key, unwrapped(tensor));
  return results;
}

void Graphs::explain(const std::string& failure) const {
  const auto node = between(failure, " node. Name:'", "' Status Message: ");
  const auto message = between(failure, "' Status Message: ");
  if (!node || !message || message->find("allocat") != message->npos) throw Error(failure);
  const Json& lookups = bundle_.manifest.at("lookups");
  const std::string where =
      lookups.contains(*node) ? named(lookups.at(*node)) : "node " + named(*node);
  for (const char* mark : {"out of data bounds, idx=", "invalid index found, index = "}) {
    if (const auto rest = between(*message, mark)) {
      throw Error("index " + rest->substr(0, rest->find_first_not_of("-0123456789")) +
                  " is out of range for " + where);
    }
  }
  const bool says_why = node->find(" must ") != node->npos;
  throw Error("the batch does not fit the model: " +
              (says_why ? *node : where + " failed: " + *message));
}

}  // namespace ort_optim::host
