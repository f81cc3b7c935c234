#pragma once

// The adapters that are served beside their base, from --lora-modules and --lora-dir.

#include <memory>
#include <string>
#include <vector>

#include "model/adapter/bank.h"
#include "runtime/model_source.h"

namespace tonic {

struct AdapterSetOptions {
  std::vector<std::string> modules;  // NAME=PATH

  // Unless empty, adapters from within it may be loaded later: so many at a time, and of up to that rank.
  std::string folder;
  int spare_slots = 8;
  int64_t most_rank = 16;
};

struct NamedAdapter {
  std::string name;
  ModelSource source;
  LoraSpec lora;

  // Throws unless it can be served unmerged.
  NamedAdapter(std::string name, const ModelSource& base, const Path& folder);

  AdapterBank::Contents contents_for(const AdapterBank& bank) const;
};

class AdapterSet {
 public:
  // It reads no weights of the base into memory.
  AdapterSet(const ModelSource& base, AdapterSetOptions options);

  // They take slots 1, 2 and so on.
  const std::vector<NamedAdapter>& listed() const { return listed_; }

  // Null if there are to be no adapters.
  std::unique_ptr<AdapterBank> load(const LoadedModel& base) const;

  // Opens one whose path, relative to the folder, a client has given.
  NamedAdapter open_within_folder(std::string name, const std::string& path) const;

  // For a message to a client.
  std::string without_local_paths(std::string message) const;

 private:
  const ModelSource& base_;
  AdapterSetOptions options_;
  std::vector<NamedAdapter> listed_;
};

}  // namespace tonic
