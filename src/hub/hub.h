#pragma once

// Models from the Hugging Face Hub, in the cache that huggingface_hub uses.

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "core/files.h"

namespace tonic {

struct HubSettings {
  std::string endpoint;
  Path cache;
  // Where libraries keep files of their own, beside the shared cache.
  Path assets;
  std::string token;
  // Where `hf auth login` keeps the token, and renews it. Empty if a variable gave the token.
  Path token_file;
  bool offline = false;
  // How long a connection may stall.
  std::chrono::seconds timeout{30};
  // The wait before the first retry. It doubles with each failure in a row.
  std::chrono::milliseconds retry_wait{500};

  // From HF_ENDPOINT, HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_HUB_OFFLINE and their relatives.
  static HubSettings from_environment();

  // What `token_file` holds now, if anything.
  std::string saved_token() const;
};

enum class RepoKind : uint8_t { model, dataset, kernel };

// As the Hub's API spells it.
constexpr std::string_view name_of(RepoKind kind) {
  constexpr std::string_view kNames[] = {"model", "dataset", "kernel"};
  return kNames[static_cast<int>(kind)];
}

struct PullOptions {
  // False leaves out the weights, for a caller that wants only the tokenizer or the config.
  bool weights = true;
  // Called as each file arrives: first with the bytes already on disk, and last with `done` equal to `total`.
  std::function<void(const std::string& file, int64_t done, int64_t total)> progress;
};

// Whether `name` has the form OWNER/NAME or OWNER/NAME@REVISION.
bool is_repo_id(std::string_view name);
void require_repo_id(std::string_view name);

// Whether it is such an id, with or without the :TYPE that chooses one of the repo's GGUF files.
bool is_model_id(std::string_view name);

// Whether a file's name is that of a model in GGUF, or of its first part. A vision projector's is not.
bool names_gguf_model(const std::string& file);

// Brings a model's or an adapter's config, tokenizer and safetensors files into the cache and returns their
// folder, or with a :TYPE returns the GGUF file. If the Hub cannot be reached or denies access, a copy that
// is already there serves, with a warning.
Path pull_model(std::string_view model_id, const PullOptions& options = {},
                const HubSettings& settings = HubSettings::from_environment());

}  // namespace tonic
