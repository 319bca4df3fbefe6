// A training loop for any step compiled with --loss and --optimizer. See docs/cpp.md.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <set>

#include "safetensors.h"

constexpr int kEpochs = 5;
constexpr int64_t kBatchSize = 32;

using Signature = std::map<std::string, std::string>;  // Each tensor's name, and that of its type.

Ort::Session open_session(const Ort::Env& env, const std::string& path) try {
  return Ort::Session(env, std::filesystem::path(path).c_str(), Ort::SessionOptions());
} catch (const Ort::Exception& error) {
  throw std::runtime_error("cannot load " + path + " as an ONNX model: " + error.what());
}

nlohmann::json read_manifest(const Ort::Session& session, const std::string& path) {
  Ort::AllocatorWithDefaultOptions allocator;
  const auto text = session.GetModelMetadata().LookupCustomMetadataMapAllocated("autodiff", allocator);
  const auto manifest = nlohmann::json::parse(text ? text.get() : "{}");
  if (!manifest.contains("learning_rate"))
    throw std::runtime_error(path + " is not a training step. Compile it with --loss and --optimizer");
  if (manifest.at("format") != 1) throw std::runtime_error(path + " has a manifest of an unknown format");
  return manifest;
}

// The manifest lists a gradient for each trained weight.
bool is_weight(const nlohmann::json& manifest, const std::string& name) {
  const auto lists = [&](const char* key) { return manifest.contains(key) && manifest[key].contains(name); };
  return lists("applied") || lists("sparse");
}

double as_number(const Ort::Value& scalar) {
  switch (dtype_of(scalar).onnx) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16: return scalar.GetTensorData<Ort::Float16_t>()->ToFloat();
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT: return *scalar.GetTensorData<float>();
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE: return *scalar.GetTensorData<double>();
    default: throw std::runtime_error("the loss is not float16, float32 or float64");
  }
}

class Trainer {
 public:
  Trainer(const Ort::Env& env, const std::string& path) : session_(open_session(env, path)) {
    const nlohmann::json manifest = read_manifest(session_, path);
    manifest.at("loss").get_to(loss_);
    manifest.at("state").get_to(following_);

    // These are the inputs without a default. With --weights inputs, the defaults lie beside the model.
    const std::vector<std::string> required = session_.GetInputNames();
    const std::string beside = path + ".safetensors";
    if (std::count(required.begin(), required.end(), manifest.at("learning_rate").get<std::string>()))
      fixed_ = read_safetensors(beside);

    for (size_t i = 0; i < required.size(); ++i) {
      const std::string& name = required[i];
      const Ort::TypeInfo type = session_.GetInputTypeInfo(i);
      const auto declared = type.GetTensorTypeAndShapeInfo();
      const Dtype& dtype = dtype_of(declared.GetElementType());
      if (!following_.count(name)) {
        if (!fixed_.count(name)) batch_inputs_.emplace(name, dtype.name);
      } else if (fixed_.count(name)) {
        state_.insert(fixed_.extract(name));
      } else if (is_weight(manifest, name)) {
        throw std::runtime_error(beside + " lacks the weight '" + name + "'");
      } else {
        state_.emplace(name, make_tensor(dtype, declared.GetShape()));
      }
    }
  }

  // Learns from a batch, and returns its loss.
  double step(const Tensors& batch) {
    Ort::IoBinding binding(session_);
    for (const Tensors* feed : std::initializer_list<const Tensors*>{&fixed_, &state_, &batch})
      for (const auto& [name, tensor] : *feed) binding.BindInput(name.c_str(), tensor);
    const auto cpu = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    binding.BindOutput(loss_.c_str(), cpu);
    for (const auto& [input, output] : following_) binding.BindOutput(output.c_str(), cpu);
    session_.Run(Ort::RunOptions(), binding);

    std::vector<Ort::Value> outputs = binding.GetOutputValues();  // In the order of binding.
    size_t i = 1;
    for (const auto& [input, output] : following_) state_.insert_or_assign(input, std::move(outputs[i++]));
    return as_number(outputs[0]);
  }

  const Signature& batch_inputs() const { return batch_inputs_; }
  const Tensors& state() const { return state_; }

 private:
  Ort::Session session_;
  std::string loss_;
  std::map<std::string, std::string> following_;  // Each state input, and the output with its next value.
  Signature batch_inputs_;
  Tensors state_;
  Tensors fixed_;  // Fed unchanged on every run, as the learning rate is.
};

// The data must have a tensor for each input, and all must have as many rows.
int64_t count_examples(const Tensors& data, const Signature& inputs, const std::string& path) {
  Signature found;
  std::set<int64_t> counts;
  for (const auto& [name, tensor] : data) {
    const Shape shape = shape_of(tensor);
    found.emplace(name, dtype_of(tensor).name);
    counts.insert(shape.empty() ? 0 : shape[0]);
  }
  if (found != inputs)
    throw std::runtime_error(path + " holds " + nlohmann::json(found).dump() + ", but the step takes " +
                             nlohmann::json(inputs).dump());
  if (counts.size() != 1 || counts.count(0))
    throw std::runtime_error("each tensor in " + path + " needs one row for each example, but they have " +
                             nlohmann::json(counts).dump());
  return *counts.begin();
}

Tensors take_rows(const Tensors& data, int64_t start, int64_t count) {
  Tensors batch;
  for (const auto& [name, tensor] : data) {
    const Dtype& dtype = dtype_of(tensor);
    Shape shape = shape_of(tensor);
    const size_t row_size = byte_size(dtype, shape) / shape[0];
    shape[0] = std::min(count, shape[0] - start);
    batch.emplace(name, make_tensor(dtype, shape, tensor.GetTensorData<char>() + start * row_size));
  }
  return batch;
}

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::fputs("usage: train STEP.onnx DATA.safetensors STATE.safetensors\n", stderr);
    return 2;
  }
  const std::string step_path = argv[1], data_path = argv[2], state_path = argv[3];

  Ort::Env env(ORT_LOGGING_LEVEL_FATAL);  // It would warn about each optional input, and repeat each error.
  env.DisableTelemetryEvents();
  Trainer trainer(env, step_path);
  const Tensors data = read_safetensors(data_path);
  const int64_t examples = count_examples(data, trainer.batch_inputs(), data_path);

  for (int epoch = 1; epoch <= kEpochs; ++epoch) {
    double total = 0;
    int steps = 0;
    for (int64_t start = 0; start < examples; start += kBatchSize, ++steps)
      total += trainer.step(take_rows(data, start, kBatchSize));
    if (!std::isfinite(total)) throw std::runtime_error("the loss is not finite. Check the data and lr");
    std::printf("epoch %d  loss %.6f\n", epoch, total / steps);
  }
  write_safetensors(state_path, trainer.state());
  return 0;
} catch (const Ort::Exception& error) {
  std::fprintf(stderr, "error: the step does not run on this data: %s\n", error.what());
  return 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
