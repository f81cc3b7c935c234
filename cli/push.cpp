#include <fmt/format.h>

#include "commands.h"
#include "core/console.h"
#include "core/error.h"
#include "core/sizes.h"
#include "runtime/upload.h"

namespace tonic {
namespace {

void push_and_report(const std::string& repo, const Push& push) {
  const PushResult result = push_files(repo, push);
  if (!result.removed.empty())
    fmt::print(stderr, "Removed what this replaces: {}\n", fmt::join(result.removed, ", "));
  if (result.kept_card)
    fmt::print(stderr, "Kept the repository's own {}. One that you write or edit here replaces it.\n",
               kCardFile);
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
  if (!upload.local_base.empty()) {
    fmt::print(stderr, "Its base is the folder {}, which others lack. `tonic export` merges the two.\n",
               upload.local_base);
  }
  if (!upload.left_out.empty()) fmt::print(stderr, "Left out: {}\n", fmt::join(upload.left_out, ", "));
  for (const auto& [path, name] : upload.redactor.replaced())
    fmt::print(stderr, "The path {} is published as {}\n", path, name);
  Push& push = upload.push;
  if (options.dry_run) {
    for (const auto& [name, contents] : push.files)
      print_line(fmt::format("{:>10}  {}", format_bytes(std::ssize(contents)), name));
    print_line(fmt::format("\n{}", push.files.at(kCardFile)));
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
