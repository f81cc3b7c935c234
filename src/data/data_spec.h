#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tonic {

// What becomes of a special token that a document spells, such as "<|im_end|>".
enum class SpecialTokens : uint8_t {
  found,    // It is that token in a text that a chat template has written, and characters elsewhere.
  allowed,  // It is always that token.
  plain,    // It is always characters.
};

enum class DataUse : uint8_t {
  training,
  evaluation,  // Of a data set's splits, it takes one that is not trained on.
  prompts,     // Likewise. A record needs no answer, and each line of a text file is a document.
};

// What each record must hold.
enum class RecordForm : uint8_t {
  document,
  question,    // As for DataUse::prompts, and it keeps all its fields for a reward to read.
  preference,  // A chosen answer and a rejected one.
};

// The data of a job, as the user names it.
struct DataSpec {
  static constexpr int kVersion = 2;

  // Each a file, a folder, a glob, hf://datasets/OWNER/NAME[@REVISION][/GLOB] or a well-known data set.
  std::vector<std::string> sources;
  // How many of them each --data gave, if known. Files that the shell made of one glob are one source.
  std::vector<int64_t> flag_sizes;
  // Each source's share of the tokens, on any scale. Without them, sources count by their sizes.
  std::vector<double> weights;
  // The field of a record that holds its document: one name for all sources, or one for each. Where there is
  // none, or it is "auto", the field is found.
  std::vector<std::string> fields;
  // Each ROLE=FIELD. See shapes.h.
  std::vector<std::string> columns;
  // Globs of the files that folders and globs leave out.
  std::vector<std::string> excluded;
  // What the held-out loss is measured on, in place of a part of the sources.
  std::vector<std::string> eval_sources;
  // A JSON object of variables for the chat template, or empty. A record's own count first.
  std::string template_variables;
  SpecialTokens special_tokens = SpecialTokens::found;
  // Report a broken record and go on, instead of throwing.
  bool skip_bad_records = false;
  // The most that pieces of the Hub's files may take on disk.
  double cache_gib = 4;
  // Where the job writes, if anywhere. Folders and globs leave it out.
  std::string output_folder;
  DataUse use = DataUse::training;
  RecordForm form = RecordForm::document;

  // A run keeps these two from its start: see continue_from().
  // A position of version 1 counts rows of files and held-out documents that were chosen by simpler rules.
  int version = kVersion;
  std::string date;  // YYYY-MM-DD, for the chat templates that write one. Empty for today.

  // The data that `eval_sources` names.
  DataSpec for_evaluation() const {
    DataSpec eval = *this;
    eval.sources = eval_sources;
    eval.flag_sizes = {};
    eval.weights = {};
    eval.use = DataUse::evaluation;
    if (fields.size() > 1) eval.fields = {};
    return eval;
  }
};

}  // namespace tonic
