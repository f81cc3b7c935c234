#include "pull.h"

#include "hub/hub.h"
#include "output.h"

namespace tonic {

Path pull_with_progress(const std::string& repo, Needs needs) {
  return pull_model(repo,
                    {.weights = needs == Needs::everything, .progress = transfer_progress("Downloading")});
}

void run_pull(const PullCommandOptions& options) {
  print_line(pull_with_progress(options.repo, Needs::everything).string());
}

}  // namespace tonic
