#pragma once

// What peft's adapter_config.json says. A module goes by its whole name, such as
// "model.layers.3.mlp.up_proj".

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/json.h"
#include "text/pattern.h"

namespace tonic {

class AdapterOptions {
 public:
  static constexpr const char* kFile = "adapter_config.json";

  // Refuses by name any option that Tonic does not implement.
  explicit AdapterOptions(const Path& folder);

  const Json& json() const { return *json_; }

  // A folder, or a Hub id with any @REVISION.
  const std::string& base_name() const { return base_name_; }

  // `r` and `lora_alpha`, which hold wherever no pattern says otherwise.
  int64_t rank() const { return rank_; }
  double alpha() const { return alpha_; }
  bool uses_dora() const { return uses_dora_; }
  bool keeps_tying() const { return keeps_tying_; }  // `ensure_weight_tying`

  int64_t rank_of(const std::string& module) const;
  double scale_of(const std::string& module) const;

  // Whether `modules_to_save` gives the module, or one around it, a trained copy of its own.
  bool saves_whole(const std::string& module) const;

  // The rows of a table that `trainable_token_indices` names. A plain list is for the embedding.
  std::vector<int32_t> tokens_of(const std::string& module, bool is_embedding) const;
  bool has_tokens() const { return !tokens_.empty(); }

 private:
  template <class T>
  using ByPattern = std::vector<std::pair<Pattern, T>>;

  std::shared_ptr<const Json> json_;
  std::string base_name_;
  int64_t rank_;
  double alpha_;
  bool is_stabilised_;
  bool uses_dora_;
  bool keeps_tying_;
  ByPattern<int64_t> ranks_;
  ByPattern<double> alphas_;
  std::vector<std::string> saved_modules_;
  std::vector<std::pair<std::string, std::vector<int32_t>>> tokens_;  // A plain list has no name.
};

}  // namespace tonic
