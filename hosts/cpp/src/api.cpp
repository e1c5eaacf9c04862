// The C interface: check what a caller gives, and let no exception out.

#include <mutex>

#include "ort_optim.h"
#include "trainer.h"

using namespace ort_optim::host;

struct OrtOptimTrainer {
  OrtOptimTrainer(const std::string& folder, int threads) : trainer(folder, threads) {}

  std::mutex turn;
  Trainer trainer;
  Value prediction;
};

namespace {

thread_local std::string last_error;

template <class Work>
int guarded(Work work) noexcept {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    last_error = error.what();
    return 1;
  }
}

template <class T>
T* required(T* pointer, const char* what) {
  if (!pointer) throw Error(std::string(what) + " is null");
  return pointer;
}

template <class Work>
int in_turn(OrtOptimTrainer* handle, Work work) noexcept {
  return guarded([&] {
    const std::lock_guard<std::mutex> lock(required(handle, "the trainer")->turn);
    work(handle->trainer);
  });
}

bool has_flag(int32_t flags, int32_t allowed) {
  if (flags & ~allowed) throw Error("this call does not take the flags " + std::to_string(flags));
  return flags;
}

// Labels are `loose`: they may have more or fewer trailing axes of 1.
Value conformed(const std::string& what, const OrtOptimTensor& given, const Declared& declared,
                bool loose = false) {
  if (given.rank < 0 || (given.rank && !given.shape)) throw Error(what + " has no shape");
  const Shape shape(given.shape, given.shape + given.rank);
  Value value{type_of(given.type), shape, const_cast<void*>(given.data), nullptr};
  if (value.type != declared.type) {
    throw Error(what + " must be " + declared.type->name + ", got " + value.type->name);
  }
  if (value.bytes() != given.bytes || (given.bytes && !given.data)) {
    throw Error(what + " must have " + std::to_string(value.bytes()) + " bytes, for its shape");
  }
  if (loose) value.shape.resize(declared.shape.size(), 1);
  if (value.bytes() != given.bytes || (declared.ranked && !fits(value.shape, declared.shape))) {
    throw Error(what + " must have shape " + text_of(declared.shape) + ", got " + text_of(shape));
  }
  if (given.bytes && reinterpret_cast<uintptr_t>(given.data) % value.type->size == 0) return value;
  Value aligned = zeros(value.type, value.shape);
  aligned.assign(value);
  return aligned;
}

Values inputs_of(const Bundle& bundle, const OrtOptimBatch* batch) {
  Values values;
  for (size_t i = 0; i < required(batch, "the batch")->input_count; ++i) {
    const OrtOptimTensor& given = required(batch->inputs, "the list of inputs")[i];
    const std::string name = required(given.name, "the name of an input");
    if (!std::count(bundle.inputs.begin(), bundle.inputs.end(), name)) {
      throw Error("the model has no input '" + name + "'; it has " + Json(bundle.inputs).dump());
    }
    values["data/" + name] = conformed("input '" + name + "'", given, bundle.data.at(name));
  }
  return values;
}

void add_labels(const Bundle& bundle, const std::string& role, std::string Loss::* input,
                const OrtOptimTensor* given, size_t count, Values& values) {
  std::vector<const Loss*> takers;
  for (const Loss& loss : bundle.losses) {
    if (!(loss.*input).empty()) takers.push_back(&loss);
  }
  for (size_t i = 0; i < count; ++i) {
    const char* name = required(given, "a list of labels")[i].name;
    const auto found = std::find_if(takers.begin(), takers.end(), [&](const Loss* loss) {
      return name ? loss->name == name : takers.size() == 1;
    });
    if (takers.empty()) throw Error("the bundle's loss takes no " + role);
    if (found == takers.end())
      throw Error("a " + role + " must have the name of its loss's output");
    const std::string& own = (*found)->*input;
    values["data/" + own] = conformed(role, given[i], bundle.data.at(own), true);
  }
  for (const Loss* loss : takers) {
    if (!values.count("data/" + loss->*input)) {
      throw Error("the loss on '" + loss->name + "' needs a " + role);
    }
  }
}

Values batch_of(const Bundle& bundle, const OrtOptimBatch* batch) {
  Values values = inputs_of(bundle, batch);
  add_labels(bundle, "target", &Loss::target, batch->targets, batch->target_count, values);
  add_labels(bundle, "sample_weight", &Loss::sample_weight, batch->sample_weights,
             batch->sample_weight_count, values);
  return values;
}

OrtOptimTensor shown(const std::string& name, const Value& value) {
  const auto rank = static_cast<int32_t>(value.shape.size());
  return {name.c_str(), value.type->code, rank, value.shape.data(), value.data, value.bytes()};
}

}  // namespace

const char* ort_optim_last_error() { return last_error.c_str(); }

int ort_optim_open(const char* folder, int32_t threads, OrtOptimTrainer** trainer) {
  return guarded([&] {
    *required(trainer, "the place for the trainer") = nullptr;
    if (threads < 0) throw Error("threads must be at least 0");
    *trainer = new OrtOptimTrainer(required(folder, "the folder"), threads);
  });
}

void ort_optim_close(OrtOptimTrainer* trainer) { delete trainer; }

int ort_optim_step(OrtOptimTrainer* trainer, const OrtOptimBatch* batch, float* loss) {
  return in_turn(trainer, [&](Trainer& own) {
    const float value = own.step(batch_of(own.bundle, batch));
    if (loss) *loss = value;
  });
}

int ort_optim_apply(OrtOptimTrainer* trainer, int32_t* applied) {
  return in_turn(trainer, [&](Trainer& own) {
    const bool done = own.apply();
    if (applied) *applied = done;
  });
}

int ort_optim_evaluate(OrtOptimTrainer* trainer, const OrtOptimBatch* batch, float* loss) {
  return in_turn(trainer, [&](Trainer& own) {
    *required(loss, "the place for the loss") = own.evaluate(batch_of(own.bundle, batch));
  });
}

int ort_optim_predict(OrtOptimTrainer* trainer, const OrtOptimBatch* batch, const char* output,
                      OrtOptimTensor* result) {
  return in_turn(trainer, [&](Trainer& own) {
    required(result, "the place for the result");
    trainer->prediction = own.predict(inputs_of(own.bundle, batch), output);
    const auto& names = own.bundle.outputs;
    *result = shown(output ? *std::find(names.begin(), names.end(), output) : names[0],
                    trainer->prediction);
  });
}

int ort_optim_get_counts(OrtOptimTrainer* trainer, int64_t* steps, int64_t* skipped) {
  return in_turn(trainer, [&](Trainer& own) {
    if (steps) *steps = own.progress.steps;
    if (skipped) *skipped = own.progress.skipped;
  });
}

const char* ort_optim_warning(OrtOptimTrainer* trainer) {
  const char* text = nullptr;
  in_turn(trainer,
          [&](Trainer& own) { text = own.warning.empty() ? nullptr : own.warning.c_str(); });
  return text;
}

int ort_optim_get_learning_rate(OrtOptimTrainer* trainer, const char* group, double* rate) {
  return in_turn(trainer, [&](Trainer& own) {
    *required(rate, "the place for the rate") = own.learning_rate(group);
  });
}

int ort_optim_set_learning_rate(OrtOptimTrainer* trainer, const char* group, double rate) {
  return in_turn(trainer, [&](Trainer& own) { own.set_learning_rate(group, rate); });
}

const char* ort_optim_weight_name(OrtOptimTrainer* trainer, size_t index) {
  const char* name = nullptr;
  in_turn(trainer, [&](Trainer& own) {
    for (const auto& [key, declared] : own.bundle.tensors) {
      if (!starts_with(key, "state/") && !index--) name = declared.name.c_str();
    }
  });
  return name;
}

int ort_optim_get_weights(OrtOptimTrainer* trainer, const char* name, OrtOptimTensor* weights) {
  return in_turn(trainer, [&](Trainer& own) {
    const std::string key = own.key_of(required(name, "the name"));
    *required(weights, "the place for the weights") =
        shown(own.bundle.tensors.at(key).name, own.tensor(key));
  });
}

int ort_optim_set_weights(OrtOptimTrainer* trainer, const OrtOptimTensor* weights) {
  return in_turn(trainer, [&](Trainer& own) {
    const std::string name = required(required(weights, "the tensor")->name, "its name");
    const std::string key = own.key_of(name);
    own.replace({{key, conformed("'" + name + "'", *weights, own.bundle.tensors.at(key))}});
  });
}

int ort_optim_save(OrtOptimTrainer* trainer, const char* path, int32_t flags) {
  return in_turn(trainer, [&](Trainer& own) {
    own.save(required(path, "the path"), has_flag(flags, ORT_OPTIM_WEIGHTS_ONLY));
  });
}

int ort_optim_load(OrtOptimTrainer* trainer, const char* path, int32_t flags) {
  return in_turn(trainer, [&](Trainer& own) {
    own.load(required(path, "the path"), has_flag(flags, ORT_OPTIM_WEIGHTS_ONLY));
  });
}

int ort_optim_export(OrtOptimTrainer* trainer, const char* path, int32_t flags) {
  return in_turn(trainer, [&](Trainer& own) {
    own.export_model(required(path, "the path"), has_flag(flags, ORT_OPTIM_SLOW));
  });
}
