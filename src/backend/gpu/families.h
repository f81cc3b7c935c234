#pragma once

#include <set>
#include <string>
#include <string_view>

#include "ops/backend.h"

namespace tonic::gpu {

// Which families of kernels a back end may choose from. See Kernel::family.
class Families {
 public:
  bool allows(std::string_view name) const { return !avoided_.contains(name); }

  // Returns whether it was allowed until now.
  bool avoid(std::string_view name) { return avoided_.emplace(name).second; }

 private:
  std::set<std::string, std::less<>> avoided_;
};

inline Kernel of_family(std::string_view family, Kernel kernel) {
  kernel.family = family;
  return kernel;
}

}  // namespace tonic::gpu
