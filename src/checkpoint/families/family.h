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

  // Of a multimodal family: the part that Tonic runs, whose fields are in `text_config`.
  virtual const Family& text_model() const { return *this; }
  bool is_multimodal() const { return &text_model() != this; }

  // Refuses, by name, any field that asks for arithmetic that the spec cannot express. The reader's notes are
  // left as a configuration of saved_as() that transformers 4 and 5 both read.
  virtual ModelSpec read_spec(ConfigReader& config) const = 0;

  // The tensors that hold a parameter, in the order of its rows.
  virtual std::vector<StoredPart> parts(const Parameter& parameter, const ModelSpec& spec) const;

  // The name that parts() knows a tensor by, for a family whose files vary.
  virtual std::string usual_name(const std::string& stored) const { return stored; }

  // Whether a tensor that holds no parameter belongs in the files all the same, and so in any export.
  virtual bool carries(const std::string& name, const ModelSpec& /*spec*/) const {
    return name.starts_with("mtp.");
  }

 protected:
  // In a name, {0} stands for the layer, and {1} for an expert's place in it.
  using ModuleNames = std::initializer_list<std::pair<Role, std::string_view>>;

  // The modules that hold one expert's share of a parameter, such as "model.layers.3.self_attn.q_proj". There
  // is one for each segment, in which neighbours that are the same are one tensor, or one for all the
  // segments. Coefficients go by their tensors' whole names.
  virtual std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const;

  // Those that a table lists for the parameter's role, if any.
  static std::vector<std::string> listed(ModuleNames names, const Parameter& parameter, int64_t expert);

  // The same, and otherwise Llama's.
  std::vector<std::string> listed_or_usual(ModuleNames names, const Parameter& parameter,
                                           int64_t expert) const;

  static std::string in_layer(const Parameter& parameter, std::string_view module);

 private:
  std::string_view name_;
  std::string_view architecture_;
};

// `origin` says where the name came from, for the error if there is no such family.
const Family& find_family(std::string_view name, std::string_view origin);

// The multimodal family of that name whose text model is `text_name`, where the name can have several.
const Family& find_multimodal_family(std::string_view name, std::string_view text_name,
                                     std::string_view origin);

// The adapters, by the file that defines them.
std::vector<const Family*> dense_families();
std::vector<const Family*> fused_families();
std::vector<const Family*> gemma_families();
std::vector<const Family*> hybrid_families();
std::vector<const Family*> multimodal_families();
std::vector<const Family*> routed_families();

template <class... Adapters>
std::vector<const Family*> adapters() {
  static const std::tuple<Adapters...> kInstances;
  return {&std::get<Adapters>(kInstances)...};
}

}  // namespace tonic
