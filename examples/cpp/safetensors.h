// Reads and writes .safetensors files as onnxruntime's tensors, on a little-endian machine.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

using Shape = std::vector<int64_t>;
using Tensors = std::map<std::string, Ort::Value>;

struct Dtype {
  const char* name;
  ONNXTensorElementDataType onnx;
  size_t size;
};

inline constexpr Dtype kDtypes[] = {
    {"F16", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, 2}, {"BF16", ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, 2},
    {"F32", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, 4},   {"F64", ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, 8},
    {"I8", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, 1},     {"U8", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, 1},
    {"I32", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, 4},   {"I64", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, 8},
    {"BOOL", ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, 1},
};

inline const Dtype& dtype_named(const std::string& name) {
  for (const Dtype& dtype : kDtypes)
    if (dtype.name == name) return dtype;
  throw std::runtime_error("the type " + name + " is not supported");
}

inline const Dtype& dtype_of(ONNXTensorElementDataType onnx) {
  for (const Dtype& dtype : kDtypes)
    if (dtype.onnx == onnx) return dtype;
  throw std::runtime_error("ONNX's element type " + std::to_string(onnx) + " is not supported");
}

inline const Dtype& dtype_of(const Ort::Value& tensor) {
  return dtype_of(tensor.GetTensorTypeAndShapeInfo().GetElementType());
}

inline Shape shape_of(const Ort::Value& tensor) { return tensor.GetTensorTypeAndShapeInfo().GetShape(); }

inline size_t byte_size(const Dtype& dtype, const Shape& shape) {
  size_t size = dtype.size;
  for (int64_t axis : shape) {
    if (axis < 0 || (axis > 0 && size > SIZE_MAX / axis))
      throw std::runtime_error("no tensor has the shape " + nlohmann::json(shape).dump());
    size *= axis;
  }
  return size;
}

// A copy of `bytes`, or zeros without them.
inline Ort::Value make_tensor(const Dtype& dtype, const Shape& shape, const char* bytes = nullptr) {
  const size_t size = byte_size(dtype, shape);
  Ort::AllocatorWithDefaultOptions allocator;
  Ort::Value tensor = Ort::Value::CreateTensor(allocator, shape.data(), shape.size(), dtype.onnx);
  if (size > 0 && bytes) std::memcpy(tensor.GetTensorMutableRawData(), bytes, size);
  if (size > 0 && !bytes) std::memset(tensor.GetTensorMutableRawData(), 0, size);
  return tensor;
}

inline Tensors decode_safetensors(const std::string& bytes) {
  uint64_t length = 0;
  if (bytes.size() >= sizeof length) std::memcpy(&length, bytes.data(), sizeof length);
  if (length == 0 || length > bytes.size() - sizeof length)
    throw std::runtime_error("it is not a .safetensors file");
  const auto header = nlohmann::json::parse(bytes.substr(sizeof length, length));
  const size_t start = sizeof length + length;

  Tensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const Dtype& dtype = dtype_named(entry.at("dtype"));
    const auto shape = entry.at("shape").get<Shape>();
    const auto [begin, end] = entry.at("data_offsets").get<std::pair<size_t, size_t>>();
    if (begin > end || end > bytes.size() - start || end - begin != byte_size(dtype, shape))
      throw std::runtime_error("the tensor '" + name + "' is cut short or damaged");
    tensors.emplace(name, make_tensor(dtype, shape, bytes.data() + start + begin));
  }
  return tensors;
}

inline Tensors read_safetensors(const std::string& path) try {
  if (!std::filesystem::is_regular_file(path)) throw std::runtime_error("there is no such file");
  std::string bytes(std::filesystem::file_size(path), '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), bytes.size()))
    throw std::runtime_error("it does not open");
  return decode_safetensors(bytes);
} catch (const std::exception& error) {
  throw std::runtime_error("cannot read " + path + ": " + error.what());
}

inline void write_safetensors(const std::string& path, const Tensors& tensors) {
  auto header = nlohmann::json::object();
  std::string body;
  for (const auto& [name, tensor] : tensors) {
    const Dtype& dtype = dtype_of(tensor);
    const Shape shape = shape_of(tensor);
    const size_t begin = body.size();
    body.append(tensor.GetTensorData<char>(), byte_size(dtype, shape));
    header[name] = {{"dtype", dtype.name}, {"shape", shape}, {"data_offsets", {begin, body.size()}}};
  }
  const std::string text = header.dump();
  const uint64_t length = text.size();
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), sizeof length) << text << body << std::flush;
  if (!file) throw std::runtime_error("cannot write " + path);
}
