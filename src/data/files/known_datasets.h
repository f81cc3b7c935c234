#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tonic {

// The files of a data set on the Hub that match any of some globs.
struct HubFiles {
  std::string repo;  // OWNER/NAME[@REVISION]
  std::vector<std::string> patterns;
};

// What NAME[@REVISION][:PART,PART...] stands for, if NAME is oscar, fineweb-edu or c4.
std::optional<HubFiles> find_known_dataset(const std::string& source);

}  // namespace tonic
