#pragma once

// `tonic check`: a few seconds of cases, which find the kernels that a device cannot be trusted with.

#include "check/cases.h"

namespace tonic {

struct Finding {
  std::string fault;    // The case, and what was wrong in it.
  std::string avoided;  // For Backend::avoid().
  bool has_substitute;  // If not, the kernel's ops are refused.
};

struct CheckReport {
  int64_t cases = 0;
  std::vector<Finding> findings;
};

// Leaves the back end avoiding whatever failed. The kernels that take over have then passed too.
CheckReport check_kernels(Backend& backend);

}  // namespace tonic
