#pragma once

#include <string>
#include <string_view>

namespace tonic {

// OWNER/NAME, or OWNER/NAME@REVISION.
struct RepoId {
  explicit RepoId(std::string_view id);

  std::string name;
  // As git spells it. An id may write a slash as %2F, and refs/convert/parquet as ~parquet.
  std::string revision;
};

// The id that OWNER/NAME[@REVISION][/PATH] begins with. As in huggingface_hub, a slash ends the revision
// unless that is refs/convert/FORMAT or refs/pr/NUMBER.
std::string_view leading_repo_id(std::string_view address);

}  // namespace tonic
