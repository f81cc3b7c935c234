#include <chrono>

#include "backend/open.h"
#include "commands.h"
#include "runtime/device_check.h"

namespace tonic {

void run_check(const std::string& device) {
  const std::unique_ptr<Backend> backend = open_backend(device);
  const DeviceInfo& info = backend->info();
  fmt::print("Device: {} ({})\n", info.kind, info.platform.empty() ? info.description : info.platform);
  std::fflush(stdout);

  const auto start = std::chrono::steady_clock::now();
  const CheckReport report = check_device(*backend);
  for (const Finding& finding : report.findings) fmt::print("{}\n", describe(finding));
  std::fflush(stdout);
  require(report.findings.empty(), "the check found {} wrong {}", report.findings.size(),
          report.findings.size() == 1 ? "kernel" : "kernels");
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  fmt::print("All {} cases passed in {:.1f} s\n", report.cases, seconds.count());
}

}  // namespace tonic
