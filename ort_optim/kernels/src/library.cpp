// What a library exports: the registration of its operators with ONNX Runtime.

#include <atomic>
#include <deque>
#include <functional>
#include <memory>

#include "exports.h"
#include "operators.h"
#include "rules/all.h"

#ifdef _WIN32
#define NOMINMAX 1
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#endif

namespace ort_optim {
namespace {

// `Adagrad`, `Adagrad_2`, ...: see FUSED_VARIANTS in graph/functions.py.
constexpr int kVariants = 16;
constexpr int kInvalidArgument = 2;

constexpr int64_t kMostThreads = 1024;

using Factory = std::function<Operator*(const Attributes&)>;

// Calls `visit(name, factory)` for each operator that stored graphs may call.
template <class Visit>
void each_operator(Visit visit) {
  visit("CheckGradient", make<CheckGradient>);
  visit("CoalesceGradient", make<CoalesceGradient>);
  visit("Gate", make<Gate>);
  Rules::each([&](auto tag, int number) {
    using Chosen = typename decltype(tag)::type;
    visit(Chosen::kName,
          [number](const Attributes& given) { return new Update(given, Chosen{}, number); });
  });
}

// No exception may cross the C API.
template <class Body>
ort::Status* guarded(const ort::Api& api, const std::string& name, Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(kInvalidArgument, (name + ": " + error.what()).c_str());
  }
}

// Every operator is declared with any number of inputs and outputs of any type, and checks them
// itself. One declaration then serves all storage types and gradient kinds.
struct Registration : ort::CustomOp {
  struct Kernel {
    const ort::Api& api;
    const Registration& registration;
    std::unique_ptr<Operator> op;
    int threads;
    std::atomic<bool> run_before{false};
  };

  std::string op_name;
  Factory factory;

  Registration(std::string title, Factory maker)
      : ort::CustomOp{}, op_name(std::move(title)), factory(std::move(maker)) {
    using Self = const ort::CustomOp*;
    version = ort::kApiVersion;
    name = [](Self self) { return static_cast<const Registration*>(self)->op_name.c_str(); };
    provider = [](Self) -> const char* {
      return backend::kOnGpu ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    input_count = output_count = [](Self) { return size_t{1}; };
    input_type = output_type = input_memory_type = [](Self, size_t) { return 0; };  // Any; default.
    input_characteristic = output_characteristic = [](Self, size_t) { return ort::kVariadic; };
    variadic_input_min_arity = variadic_output_min_arity = [](Self) { return 1; };
    variadic_input_homogeneous = variadic_output_homogeneous = [](Self) { return 0; };
    start_version = end_version = [](Self) { return 1; };
    create = [](Self self, const ort::Api* api, const ort::KernelInfo* info, void** kernel) {
      const Registration& registration = *static_cast<const Registration*>(self);
      return guarded(*api, registration.op_name, [&] {
        const Attributes attributes(*api, info);
        const int64_t threads = std::min(attributes.integer("threads", 0, 0), kMostThreads);
        std::unique_ptr<Operator> op(registration.factory(attributes));
        *kernel = new Kernel{*api, registration, std::move(op), static_cast<int>(threads)};
      });
    };
    compute = [](void* state, ort::KernelContext* context) {
      Kernel& kernel = *static_cast<Kernel*>(state);
      return guarded(kernel.api, kernel.registration.op_name, [&] {
        Node node(kernel.api, context, kernel.run_before.load(std::memory_order_relaxed),
                  kernel.threads);
        kernel.op->compute(node);
        kernel.run_before.store(true, std::memory_order_relaxed);
      });
    };
    destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }
};

// ORT unloads a library with its last session, and the threads of cpu/pool.h outlive that. On Linux
// the linker prevents it, and macOS unloads no library that has thread-local variables.
void stay_loaded() {
#ifdef _WIN32
  HMODULE self;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
                     reinterpret_cast<LPCWSTR>(&stay_loaded), &self);
#endif
}

// Sessions refer to the domain and its operators, so they last as long as the library.
ort::Domain* create_domain(const ort::Api& api) {
  stay_loaded();
  static std::deque<Registration> registrations;
  ort::Domain* domain;
  check(api, api.CreateCustomOpDomain("ort_optim", &domain));
  each_operator([&](const char* name, const Factory& factory) {
    for (int variant = 1; variant <= kVariants; ++variant) {
      registrations.emplace_back(variant > 1 ? name + ("_" + std::to_string(variant)) : name,
                                 factory);
      check(api, api.CustomOpDomain_Add(domain, &registrations.back()));
    }
  });
  for (const NamedOperator* own = backend::own_operators(); own->name; ++own) {
    check(api, api.CustomOpDomain_Add(domain, &registrations.emplace_back(own->name, own->make)));
  }
  return domain;
}

}  // namespace
}  // namespace ort_optim

// The names of the operators, with spaces between them.
ORT_OPTIM_EXPORT const char* ort_optim_operators() {
  static const std::string names = [] {
    std::string text;
    ort_optim::each_operator([&](const char* name, const auto&) { (text += name) += ' '; });
    for (auto* own = ort_optim::backend::own_operators(); own->name; ++own) {
      (text += own->name) += ' ';
    }
    return text;
  }();
  return names.c_str();
}

ORT_OPTIM_EXPORT const char* ort_optim_variant() { return ort_optim::backend::variant(); }

ORT_OPTIM_EXPORT ort_optim::ort::Status* RegisterCustomOps(ort_optim::ort::SessionOptions* options,
                                                           const ort_optim::ort::ApiBase* base) {
  using namespace ort_optim;
  const ort::Api* api = base->get_api(ort::kApiVersion);
  if (!api) return base->get_api(1)->CreateStatus(kInvalidArgument, "ONNX Runtime is too old");
  return guarded(*api, "ort_optim", [&] {
    if (!backend::variant()) {
      throw std::invalid_argument("ORT_OPTIM_ISA names no instruction set that this CPU runs");
    }
    static ort::Domain* const domain = create_domain(*api);
    check(*api, api->AddCustomOpDomain(options, domain));
  });
}
