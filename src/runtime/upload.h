#pragma once

#include <list>
#include <string>
#include <vector>

#include "hub/push.h"
#include "runtime/local_paths.h"

namespace tonic {

// What is pushed from a folder, with its files held open, so that a run may prune them meanwhile.
class Upload {
 public:
  // The folder of a model, an adapter, a run or the built kernels.
  explicit Upload(const std::string& name);

  Push push;
  std::vector<std::string> left_out;
  PathRedactor redactor;
  std::string version_branch;  // Where `kernels` looks for this version of a kernel.
  std::string local_base;      // An adapter's base, if it is a folder that others lack.

 private:
  void gather_model(const std::string& name);
  void gather_kernels(const Path& folder);
  void add_top_files(const Path& folder, bool (*belongs)(const std::string&));
  void add(const Path& file, const std::string& name);
  void redact_metadata(std::string_view mapped, const Path& file);
  void add_card(std::string generated);

  std::list<MappedFile> mapped_;
  std::list<std::string> texts_;
};

}  // namespace tonic
