#include "train/run/checksums.h"

#include <map>

#include <nlohmann/json.hpp>

#include "core/checksum.h"
#include "core/error.h"
#include "core/write_watcher.h"
#include "train/run/definition.h"

namespace tonic {
namespace {

constexpr const char* kChecksumsFile = "training/checksums.json";

// Users are told to edit it when an adapter's base moves.
constexpr const char* kEditableFile = "adapter_config.json";

class WrittenChecksums : public WriteWatcher {
 public:
  void created(const Path& file) override { checksums_[file] = {}; }
  void appended(const Path& file, std::string_view bytes) override { checksums_[file].add(bytes); }

  // A file that was copied or renamed into place has to be read.
  std::string of(const Path& file) const {
    const auto found = checksums_.find(file);
    return found != checksums_.end() ? found->second.hex() : checksum_of_file(file);
  }

 private:
  std::map<Path, Checksum> checksums_;
};

bool verify_chosen(const Path& checkpoint, const std::function<bool(const Path&)>& is_chosen) {
  const Path list = checkpoint / kChecksumsFile;
  if (!exists(list)) return false;
  const Json files = read_versioned(list).value("xxh3", Json());
  require(files.is_object(), "{} has no checksums", list.string());
  for (const auto& [name, checksum] : files.items()) {
    if (!is_chosen(name)) continue;
    require(checksum == checksum_of_file(checkpoint / name), "{} has changed since it was saved",
            (checkpoint / name).string());
  }
  return true;
}

}  // namespace

void write_with_checksums(const Path& checkpoint, const std::function<void()>& write) {
  WrittenChecksums written;
  write();
  std::map<std::string, std::string> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(checkpoint)) {
    const Path name = entry.path().lexically_relative(checkpoint);
    if (entry.is_regular_file() && name != kEditableFile) files[name] = written.of(entry.path());
  }
  write_json(checkpoint / kChecksumsFile, {{"version", kRunVersion}, {"xxh3", files}});
}

bool verify_files(const Path& checkpoint) {
  return verify_chosen(checkpoint, [](const Path&) { return true; });
}

void verify_weights(const Path& model) {
  try {
    verify_chosen(model, [&](const Path& name) {
      return !name.has_parent_path() && name.extension() == ".safetensors" && exists(model / name);
    });
  } catch (const Error& error) {
    fail("{}: use another checkpoint, or remove {} to take this one as it is", error.what(),
         (model / kChecksumsFile).string());
  }
}

}  // namespace tonic
