#include "runtime/upload.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include <fnmatch.h>
#include <nlohmann/json.hpp>
#include <sys/mman.h>

#include "core/error.h"
#include "runtime/model_card.h"
#include "runtime/model_source.h"
#include "text/utf8.h"

namespace tonic {
namespace {

namespace fs = std::filesystem;

bool is_weights(const std::string& name) {
  return name.starts_with("model") && name.ends_with(".safetensors") && !Path(name).has_parent_path();
}

// A model's folder may also hold data, logs and secrets, so files are chosen by name.
bool is_model_file(const std::string& name) {
  constexpr std::string_view kNames[] = {
      "adapter_base.json",       "adapter_config.json", "adapter_model.safetensors",
      "added_tokens.json",       "chat_template.jinja", "config.json",
      "generation_config.json",  "merges.txt",          "model.safetensors.index.json",
      "special_tokens_map.json", "tokenizer.json",      "tokenizer.model",
      "tokenizer_config.json",   "vocab.json"};
  return is_weights(name) || name == Tokenizer::kToolTemplateFile || std::ranges::count(kNames, name) > 0 ||
         std::ranges::count(kProcessorFiles, name) > 0;
}

// Whether a loader would take the repo's file for part of the new model. Weights under a name such as
// model-q4.safetensors are the owner's.
bool would_be_loaded(const std::string& name) {
  const bool is_shard = fnmatch("model-[0-9]*-of-[0-9]*.safetensors", name.c_str(), FNM_PATHNAME) == 0;
  return is_shard || name == "model.safetensors" || (is_model_file(name) && !is_weights(name));
}

// The other JSON files are vocabularies.
bool is_settings(const std::string& name) {
  return name.ends_with(".json") && name != "tokenizer.json" && name != "vocab.json" &&
         name != "added_tokens.json";
}

bool is_notice(const std::string& name) {
  return name == kCardFile || Path(name).stem() == "LICENSE" || Path(name).stem() == "NOTICE";
}

}  // namespace

Upload::Upload(const std::string& name) {
  require(is_directory(Path(name)), "there is no folder {}", name);
  exists(Path(name) / "build.toml") ? gather_kernels(name) : gather_model(name);
}

void Upload::gather_model(const std::string& name) {
  const Path folder = model_folder(name, Needs::everything);
  require(!is_gguf(folder), "{} is in GGUF, which `tonic push` does not send: use `hf upload`",
          folder.string());
  const ModelSummary summary = summarize_folder(name, folder);
  push.is_stale = would_be_loaded;
  push.foreign_file = summary.is_adapter ? "config.json" : "adapter_config.json";
  add_top_files(folder, is_model_file);
  if (const Path file = folder / Tokenizer::kToolTemplateFile; exists(file))
    add(file, Tokenizer::kToolTemplateFile);
  require(!push.files.contains(push.foreign_file), "{} holds both a model and an adapter", name);
  add_card(model_card(summary));
  if (summary.is_adapter && !names_hub_model(summary.base) && !names_hub_model(public_name(summary.base)))
    local_base = summary.base;
}

void Upload::gather_kernels(const Path& folder) {
  push.kind = RepoKind::kernel;
  // Variants that are not built here, such as the other vendor's, stay.
  push.is_stale = [folder](const std::string& name) {
    const size_t variant_end = name.find('/', std::strlen("build/"));
    return name.starts_with("build/") && variant_end != name.npos &&
           is_directory(folder / name.substr(0, variant_end));
  };
  add_top_files(folder, [](const std::string& name) { return name == "build.toml"; });
  require(is_directory(folder / "build"), "{} is not built: push build/hf-kernels", folder.string());
  for (const auto& entry : fs::recursive_directory_iterator(folder / "build")) {
    const std::string name = entry.path().lexically_relative(folder);
    const bool is_litter = name.find("/.") != name.npos || name.find("/__pycache__/") != name.npos;
    if (is_litter || !fs::is_regular_file(entry.symlink_status())) continue;
    add(entry.path(), name);
    if (entry.path().filename() != "metadata.json") continue;
    const Json metadata = read_json(entry.path());
    require(metadata.contains("version") && metadata["version"].is_number_unsigned(), "{} has no version",
            entry.path().string());
    version_branch = "v" + metadata["version"].dump();
  }
  require(!version_branch.empty(), "{} has no variant with a metadata.json", (folder / "build").string());
  add_card(kernel_card());
}

void Upload::add_top_files(const Path& folder, bool (*belongs)(const std::string&)) {
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (entry.is_directory()) continue;
    belongs(name) || is_notice(name) ? add(entry.path(), name) : left_out.push_back(name);
  }
  std::ranges::sort(left_out);
}

void Upload::add(const Path& file, const std::string& name) {
  require(find_invalid_utf8(name) == std::string::npos, "the name of {} is not UTF-8", file.string());
  std::string_view& contents = push.files[name] = mapped_.emplace_back(file).bytes();
  if (is_settings(name))
    contents = texts_.emplace_back(redactor.redact_settings(read_text(file), file.string()));
  if (name.ends_with(".safetensors")) redact_metadata(contents, file);
}

// The mapping is private, so writing to it copies the header's pages and leaves the file as it is.
void Upload::redact_metadata(std::string_view mapped, const Path& file) {
  uint64_t size = 0;
  mapped.copy(reinterpret_cast<char*>(&size), sizeof size);
  require(mapped.size() > sizeof size && size <= mapped.size() - sizeof size, "{} has no whole header",
          file.string());
  const std::string_view header = mapped.substr(sizeof size, size);
  const std::string redacted = redactor.redact_header(header, file.string());
  if (redacted == header) return;
  char* const start = const_cast<char*>(mapped.data());
  if (mprotect(start, sizeof size + size, PROT_READ | PROT_WRITE) != 0)
    fail("cannot take the paths out of {}: {}", file.string(), std::strerror(errno));
  redacted.copy(start + sizeof size, size);
}

// The folder's own card comes first. One that Tonic wrote never replaces one that a person did.
void Upload::add_card(std::string generated) {
  const auto own = push.files.find(kCardFile);
  std::string card = own != push.files.end() ? std::string(own->second) : std::move(generated);
  const bool is_owners = !is_unedited_card(card);
  push.files[kCardFile] = texts_.emplace_back(is_owners ? redactor.redact_prose(card) : std::move(card));
  push.may_replace_card = [is_owners](std::string_view present) {
    return is_owners || is_unedited_card(present);
  };
}

}  // namespace tonic
