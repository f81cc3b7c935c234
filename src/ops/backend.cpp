#include "ops/backend.h"

namespace tonic {

// nvcc 13.0 rejects this inside the class.
std::function<void()> Backend::mark() {
  return [this] { synchronize(); };
}

}  // namespace tonic
