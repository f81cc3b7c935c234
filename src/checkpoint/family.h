#pragma once

// Model families: the only place that knows their names. An adapter translates between a family's files and
// the spec, and says nothing else about the model.

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config_reader.h"
#include "spec/parameters.h"

namespace tonic {

// The defaults are Llama's, which most families follow but for a few fields and names.
class Family {
 public:
  virtual ~Family() = default;

  // The `model_type` of config.json, and the transformers class in its `architectures`.
  virtual std::string_view name() const = 0;
  virtual std::string_view architecture() const = 0;

  // Refuses, by name, any field that asks for arithmetic that the spec cannot express.
  virtual ModelSpec read_spec(const ConfigReader& config) const;

  // The fields from which read_spec() gives `spec` back, spelled so that transformers 4 and 5 both read them.
  virtual Json write_spec(const ModelSpec& spec) const;

  // The module that holds each of a parameter's segments, such as "model.layers.3.self_attn.q_proj".
  virtual std::vector<std::string> modules(const Parameter& parameter) const;
};

// A module's tensors are its name with these endings.
constexpr const char* kWeightSuffix = ".weight";
constexpr const char* kScaleSuffix = ".weight_scale";

// Rows of a parameter that a file keeps as a tensor of their own.
struct StoredSegment {
  std::string module;
  int64_t first_row;
  int64_t rows;
  std::vector<int64_t> shape;
};

std::vector<StoredSegment> stored_segments(const Family& family, const Parameter& parameter);

// `origin` says where the name came from, for the error if there is no such family.
const Family& find_family(std::string_view name, std::string_view origin);

}  // namespace tonic
