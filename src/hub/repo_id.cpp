#include "hub/repo_id.h"

namespace tonic {

RepoId::RepoId(std::string_view id)
    : name(id.substr(0, id.find('@'))), revision(name == id ? "main" : id.substr(name.size() + 1)) {
  if (revision == "~parquet") revision = "refs/convert/parquet";
  for (const std::string_view slash : {"%2F", "%2f"}) {
    for (size_t at = 0; (at = revision.find(slash, at)) != std::string::npos;)
      revision.replace(at, slash.size(), "/");
  }
}

std::string_view leading_repo_id(std::string_view address) {
  size_t end = address.find_first_of("@/", address.find('/') + 1);
  if (end == std::string_view::npos) return address;
  for (const std::string_view special : {"@refs/convert/", "@refs/pr/"}) {
    if (address.substr(end).starts_with(special)) end += special.size();
  }
  return address.substr(0, address.find('/', end));
}

}  // namespace tonic
