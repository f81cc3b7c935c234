#pragma once

// Model families: the only place that knows their names. An adapter translates between a family's files and
// the spec, and says nothing else about the model.

#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "checkpoint/config_reader.h"
#include "checkpoint/stored_part.h"
#include "spec/parameters.h"

namespace tonic {

// The defaults are Llama's, which most families follow but for a few names.
class Family {
 public:
  // The `model_type` of config.json, and the transformers class in its `architectures`.
  Family(std::string_view name, std::string_view architecture) : name_(name), architecture_(architecture) {}
  virtual ~Family() = default;

  std::string_view name() const { return name_; }
  std::string_view architecture() const { return architecture_; }

  // The family in whose files a model of this one is saved.
  virtual const Family& saved_as() const { return *this; }

  // Refuses, by name, any field that asks for arithmetic that the spec cannot express. The reader's notes are
  // left as a configuration of saved_as() that transformers 4 and 5 both read.
  virtual ModelSpec read_spec(ConfigReader& config) const = 0;

  // The tensors that hold a parameter, in the order of its rows.
  virtual std::vector<StoredPart> parts(const Parameter& parameter, const ModelSpec& spec) const;

  // The name that parts() knows a tensor by, for a family whose files vary.
  virtual std::string usual_name(const std::string& stored) const { return stored; }

 protected:
  // The modules that hold one expert's share of a parameter, such as "model.layers.3.self_attn.q_proj": one
  // for each segment, or one for all of them.
  virtual std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const;

  static std::string in_layer(const Parameter& parameter, std::string_view module);

 private:
  std::string_view name_;
  std::string_view architecture_;
};

// `origin` says where the name came from, for the error if there is no such family.
const Family& find_family(std::string_view name, std::string_view origin);

// The adapters, by the file that defines them.
std::vector<const Family*> dense_families();
std::vector<const Family*> fused_families();
std::vector<const Family*> routed_families();

template <class... Adapters>
std::vector<const Family*> adapters() {
  static const std::tuple<Adapters...> kInstances;
  return {&std::get<Adapters>(kInstances)...};
}

}  // namespace tonic
