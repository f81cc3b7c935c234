#include "runtime/device_check.h"

#include <nlohmann/json.hpp>

#include "checkpoint/staged_folder.h"
#include "core/checksum.h"
#include "core/environment.h"
#include "core/host.h"
#include "core/json.h"

namespace tonic {
namespace {

constexpr int kVerdictVersion = 1;

// The program's size and date stand for its build, since reading it all would slow every start.
Path verdict_file(const DeviceInfo& device) {
  const Path program = own_binary();
  const std::string key = fmt::format("{}\n{}\n{}\n{}", kVerdictVersion, device.platform, file_size(program),
                                      last_write_time(program).time_since_epoch().count());
  return user_cache_folder() / "tonic" / "checks" / (checksum_of(key) + ".json");
}

// A verdict that cannot be read is as good as none.
std::optional<std::vector<std::string>> avoided_in(const Path& file) {
  try {
    return read_json(file).at("avoided").get<std::vector<std::string>>();
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace

CheckReport check_device(Backend& backend) {
  const DeviceInfo before = backend.info();
  CheckReport report = check_kernels(backend);
  if (before.platform.empty()) return report;

  Json verdict = {{"version", kVerdictVersion}, {"platform", before.platform}, {"avoided", Json::array()}};
  for (const Finding& finding : report.findings) verdict["avoided"].push_back(finding.avoided);
  try {
    const Path file = verdict_file(before);
    create_folder(file.parent_path());
    replace_file(file, verdict.dump(2) + "\n");
  } catch (const Error& error) {
    fmt::print(
        stderr,
        "The check will run again next time: {}. Set XDG_CACHE_HOME to a folder that can be written.\n",
        error.what());
  }
  return report;
}

void apply_verdict(Backend& backend, bool announces) {
  if (backend.info().platform.empty()) return;
  if (const auto avoided = avoided_in(verdict_file(backend.info()))) {
    for (const std::string& name : *avoided) backend.avoid(name);
    return;
  }
  if (announces)
    fmt::print(stderr, "Checking the kernels on this GPU, which takes a few seconds the first time\n");
  for (const Finding& finding : check_device(backend).findings) {
    if (announces) fmt::print(stderr, "{}\n", describe(finding));
  }
}

std::string describe(const Finding& finding) {
  return fmt::format(
      "{} failed, so {}. {}", finding.avoided,
      finding.has_substitute ? "other kernels take its place" : "jobs that need it are refused",
      finding.fault);
}

}  // namespace tonic
