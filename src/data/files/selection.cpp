#include "data/files/selection.h"

#include <algorithm>
#include <cctype>
#include <initializer_list>

#include <fnmatch.h>

#include "data/files/byte_stream.h"
#include "data/files/glob.h"
#include "data/formats/record_reader.h"

namespace tonic {
namespace {

using Files = std::vector<FoundFile>;
using Words = std::initializer_list<std::string_view>;

bool is_among(std::string_view word, Words words) { return std::ranges::count(words, word) > 0; }

bool is_named_like(const FoundFile& found, std::initializer_list<const char*> patterns) {
  return std::ranges::any_of(patterns, [&](const char* pattern) {
    return fnmatch(pattern, found.path.filename().c_str(), FNM_CASEFOLD) == 0;
  });
}

bool has_records(const FoundFile& found) { return found.file.format != DataFormat::text; }
bool is_script(const FoundFile& found) { return is_named_like(found, {"*.py"}); }

// What a published data set keeps beside its records.
bool is_housekeeping(const FoundFile& found) {
  return is_named_like(
      found, {"readme*", "licen[cs]e*", "checksum*", "dataset_info*.json", "*.sha256", "*.md5", "_success"});
}

// Like a line of .gitignore, a pattern may start at any folder, and one that names a folder takes all in it.
bool is_excluded(const FoundFile& found, const std::vector<Glob>& globs) {
  return std::ranges::any_of(globs, [&](const Glob& glob) {
    return glob.matches(found.path) || glob.matches(Path(found.file.name).lexically_normal().relative_path());
  });
}

// A file that is named as prose and has another encoding is not passed over, since the user can convert it.
bool is_not_text(const FoundFile& found) try {
  const std::string extension = extension_of(found.file.name);
  if (why_unreadable(found.file.name) ||
      is_among(extension, {".png", ".jpg", ".jpeg", ".gif", ".webp", ".ico", ".svg", ".mp3", ".wav", ".flac",
                           ".mp4", ".bin", ".npy", ".pkl", ".pt", ".safetensors"})) {
    return true;
  }
  if (has_records(found) || found.file.dataset || is_among(extension, {".txt", ".md"})) return false;
  constexpr size_t kSniffedBytes = 8 << 10;
  StoredBytes stored(found.file, {});
  std::string head;
  ByteStream(stored, 0,
             found.file.compression == Compression::none ? std::min<int64_t>(found.file.size, kSniffedBytes)
                                                         : found.file.size)
      .append_to(head);
  const size_t last_whole = head.size() < kSniffedBytes ? head.size() : head.size() - 3;
  return find_non_text(head) < last_whole;
} catch (const BadData&) {
  return false;  // The damage is met again in its turn.
}

enum class Split : uint8_t { none, train, validation, test };

// By the words in its name, or else in those of its folders, as the Hub tells them.
Split split_of(const Path& path) {
  Split split = Split::none;
  for (const Path& part : path) {
    Split named = Split::none;
    std::string word;
    for (const char letter : lower_case(part) + '.') {
      if (std::isalpha(static_cast<unsigned char>(letter)) != 0) {
        word += letter;
        continue;
      }
      if (is_among(word, {"train", "training"})) named = Split::train;
      if (is_among(word, {"validation", "valid", "val", "dev", "eval", "evaluation"}))
        named = Split::validation;
      if (is_among(word, {"test", "testing"})) named = Split::test;
      word.clear();
    }
    if (named != Split::none) split = named;
  }
  return split;
}

class Selection {
 public:
  Selection(Source& source, Files files) : source_(source), files_(std::move(files)) {}

  const Files& files() const { return files_; }

  // Returns the files that it has taken away.
  template <class Test>
  Files take(const Test& test) {
    const auto taken = std::ranges::stable_partition(files_, std::not_fn(test));
    Files result(std::move_iterator(taken.begin()), std::move_iterator(taken.end()));
    files_.erase(taken.begin(), taken.end());
    return result;
  }

  template <class Test>
  Files leave_out(std::string_view reason, const Test& test) {
    Files taken = take(test);
    if (!taken.empty()) source_.left_out.push_back({reason});
    for (const FoundFile& found : taken) source_.left_out.back().names.push_back(found.path);
    return taken;
  }

  // A .json or .csv file may be a data set's records, its metadata, or one more file of a project.
  void tell_records_from_text() {
    constexpr int64_t kMostScripts = 2;  // A data set may have one that loads it.
    const bool scripts_are_text = std::ranges::count_if(files_, is_script) > kMostScripts;
    const auto is_beside_records = [&](const FoundFile& found) {
      return is_housekeeping(found) || (is_script(found) && !scripts_are_text);
    };
    const auto count = [&](bool records) {
      return std::ranges::count_if(files_, [&](const FoundFile& found) {
        return has_records(found) == records && !is_beside_records(found);
      });
    };
    const int64_t texts = count(false);
    const int64_t tables = count(true);

    std::set<std::string> metadata;
    for (FoundFile& found : files_) {
      if (!has_records(found) || found.file.dataset || is_housekeeping(found)) continue;
      if (!is_among(extension_of(found.file.name), {".json", ".csv", ".tsv"})) continue;
      const FileSample sample = sample_file(found.file, source_.fields);
      if (has_known_shape(sample.fields, source_.fields)) continue;
      const bool is_one_object = sample.items == 1 && found.file.format == DataFormat::json;
      if (texts > tables || (is_one_object && texts > 0)) found.file.format = DataFormat::text;
      if (is_one_object && texts == 0) metadata.insert(found.file.name);
    }
    const auto is_metadata = [&](const FoundFile& found) {
      return is_beside_records(found) || metadata.contains(found.file.name);
    };
    if (std::ranges::any_of(
            files_, [&](const FoundFile& found) { return has_records(found) && !is_metadata(found); })) {
      leave_out("as a data set's description", is_metadata);
    } else if (std::ranges::any_of(files_, is_script)) {
      for (FoundFile& found : files_) found.file.format = DataFormat::text;
    }
  }

  // Returns the validation split, for training.
  Files respect_splits(DataUse use) {
    // Among source code and prose, train.py and testing.txt are no splits.
    const auto is_data = [](const FoundFile& found) {
      return has_records(found) || is_housekeeping(found) ||
             (split_of(found.path) != Split::none &&
              is_among(extension_of(found.file.name), {".txt", ".raw", ".tokens"}));
    };
    const bool texts_are_data = std::ranges::all_of(files_, is_data);
    const auto of = [&](Split split) {
      return [=](const FoundFile& found) {
        return (has_records(found) || texts_are_data) && split_of(found.path) == split;
      };
    };
    const auto has = [&](Split split) { return std::ranges::any_of(files_, of(split)); };
    if (!(has(Split::train) || has(Split::none)) || !(has(Split::validation) || has(Split::test))) return {};

    if (use != DataUse::training) {
      const bool validates = has(Split::validation);
      leave_out(validates ? "beside the validation split" : "beside the test split",
                std::not_fn(of(validates ? Split::validation : Split::test)));
      return {};
    }
    leave_out("as the test split", of(Split::test));
    if (texts_are_data) leave_out("as a data set's description", is_housekeeping);
    return take(of(Split::validation));
  }

 private:
  Source& source_;
  Files files_;
};

std::vector<DataFile> data_files(Files found) {
  std::vector<DataFile> files;
  files.reserve(found.size());
  for (FoundFile& one : found) files.push_back(std::move(one.file));
  return files;
}

void require_readable(const Files& files) {
  for (const FoundFile& found : files) {
    if (const auto why = why_unreadable(found.file.name)) fail("{}: {}", found.file.name, *why);
  }
}

// The files whose rows a position of version 1 counts.
void select_for_version_1(Selection& selection) {
  const auto is_beside = [](const FoundFile& found) {
    return is_housekeeping(found) || is_named_like(found, {"*.py", "*.png", "*.jpg"});
  };
  if (std::ranges::any_of(selection.files(),
                          [&](const FoundFile& found) { return has_records(found) && !is_beside(found); }))
    selection.leave_out("as a data set's description", is_beside);
}

}  // namespace

void select_files(Source& source, Files found, const DataSpec& data) {
  Selection selection(source, std::move(found));
  if (data.version == 1) {
    select_for_version_1(selection);
    return take_named_files(source, selection.files());
  }
  std::vector<Glob> excluded;
  excluded.reserve(data.excluded.size());
  for (const std::string& pattern : data.excluded)
    excluded.emplace_back("**" / Path(pattern).lexically_normal().relative_path());
  selection.leave_out("by --exclude", [&](const FoundFile& file) { return is_excluded(file, excluded); });
  const Files not_text = selection.leave_out("as not text", is_not_text);
  // With nothing else but its description, the data is what could not be read.
  const auto describes = [](const FoundFile& file) {
    return is_housekeeping(file) || is_named_like(file, {"state.json", "dataset_dict.json"});
  };
  if (std::ranges::all_of(selection.files(), describes)) require_readable(not_text);
  require(!selection.files().empty(), "{} holds no files but {}", source.name,
          not_text.empty() ? "those that --exclude names" : "some that are not text");

  selection.tell_records_from_text();
  source.validation = data_files(selection.respect_splits(data.use));
  source.files = data_files(selection.files());
}

void take_named_files(Source& source, Files named) {
  require_readable(named);
  source.files = data_files(std::move(named));
}

}  // namespace tonic
