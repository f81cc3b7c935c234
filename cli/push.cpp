#include "push.h"

#include <algorithm>
#include <list>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/sizes.h"
#include "hub/push.h"
#include "model_card.h"
#include "model_source.h"
#include "output.h"
#include "text/utf8.h"

namespace tonic {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCard = "README.md";

// A model's folder may also hold data, logs and secrets, so files are chosen by name.
bool is_model_file(const std::string& name) {
  constexpr std::string_view kNames[] = {
      "adapter_base.json",       "adapter_config.json", "adapter_model.safetensors",
      "added_tokens.json",       "chat_template.jinja", "config.json",
      "generation_config.json",  "merges.txt",          "model.safetensors.index.json",
      "special_tokens_map.json", "tokenizer.json",      "tokenizer.model",
      "tokenizer_config.json",   "vocab.json"};
  const bool is_weights =
      name.starts_with("model") && name.ends_with(".safetensors") && !Path(name).has_parent_path();
  return is_weights || name == Tokenizer::kToolTemplateFile || std::ranges::count(kNames, name) > 0;
}

bool is_notice(const std::string& name) {
  return name == kCard || Path(name).stem() == "LICENSE" || Path(name).stem() == "NOTICE";
}

// What is pushed from a folder, with its files held open, so that a run may prune them meanwhile.
class Upload {
 public:
  explicit Upload(const std::string& name) {
    require(is_directory(Path(name)), "there is no folder {}", name);
    exists(Path(name) / "build.toml") ? gather_kernels(name) : gather_model(name);
  }

  Push push;
  std::vector<std::string> left_out;
  std::string version_branch;  // Where `kernels` looks for this version of a kernel.

 private:
  void gather_model(const std::string& name) {
    const Path folder = model_folder(name, Needs::everything);
    const ModelSummary summary = summarize_folder(name, folder);
    push.is_stale = is_model_file;
    push.foreign_file = summary.is_adapter ? "config.json" : "adapter_config.json";
    add_top_files(folder, is_model_file);
    if (const Path file = folder / Tokenizer::kToolTemplateFile; exists(file))
      add(file, Tokenizer::kToolTemplateFile);
    require(!push.files.contains(push.foreign_file), "{} holds both a model and an adapter", name);
    add_card(model_card(summary));
    if (summary.is_adapter && !is_repo_id(summary.base)) {
      fmt::print(stderr, "Its base is the folder {}, which others lack. `tonic export` merges the two.\n",
                 summary.base);
    }
  }

  void gather_kernels(const Path& folder) {
    push.kind = RepoKind::kernel;
    push.is_stale = [](const std::string& name) { return name.starts_with("build/"); };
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

  void add_top_files(const Path& folder, bool (*belongs)(const std::string&)) {
    for (const auto& entry : fs::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      if (entry.is_directory()) continue;
      belongs(name) || is_notice(name) ? add(entry.path(), name) : left_out.push_back(name);
    }
    std::ranges::sort(left_out);
  }

  void add(const Path& file, const std::string& name) {
    require(find_invalid_utf8(name) == std::string::npos, "the name of {} is not UTF-8", file.string());
    push.files[name] = mapped_.emplace_back(file).bytes();
  }

  // The folder's own card comes first.
  void add_card(std::string card) {
    card_ = std::move(card);
    push.files.emplace(kCard, card_);
  }

  std::list<MappedFile> mapped_;
  std::string card_;
};

void push_and_report(const std::string& repo, const Push& push) {
  const PushResult result = push_files(repo, push);
  if (!result.removed.empty())
    fmt::print(stderr, "Removed what this replaces: {}\n", fmt::join(result.removed, ", "));
  if (push.is_public && !result.is_public)
    fmt::print(stderr, "It was private already, and stays so until you change its settings.\n");
  const std::string outcome = result.changed_files == 0 && result.removed.empty()
                                  ? "Up to date"
                                  : fmt::format("Pushed {} of {} files, sending {}", result.changed_files,
                                                push.files.size(), format_bytes(result.sent_bytes));
  print_line(fmt::format("{} ({}): {}", outcome, result.is_public ? "public" : "private", result.url));
}

}  // namespace

void run_push(const PushCommandOptions& options) {
  require_repo_id(options.repo);
  require(!options.message.empty(), "--message is empty");
  Upload upload(options.folder);
  if (!upload.left_out.empty()) fmt::print(stderr, "Left out: {}\n", fmt::join(upload.left_out, ", "));
  Push& push = upload.push;
  if (options.dry_run) {
    for (const auto& [name, contents] : push.files)
      print_line(fmt::format("{:>10}  {}", format_bytes(std::ssize(contents)), name));
    print_line(fmt::format("\n{}", push.files.at(kCard)));
    return;
  }
  push.is_public = options.is_public;
  push.title = options.message;
  push.progress = transfer_progress("Uploading");
  push_and_report(options.repo, push);
  if (!upload.version_branch.empty() && options.repo.find('@') == std::string::npos)
    push_and_report(options.repo + "@" + upload.version_branch, push);
}

}  // namespace tonic
