#include "backend/open.h"

#include "backend/ref/reference.h"
#include "core/error.h"

namespace tonic {

std::unique_ptr<Backend> open_backend(std::string_view device, int /*threads*/) {
  if (device == "reference" || device == "cpu" || device == "auto") return open_reference_backend();
  fail("this build has no {} back end", device);
}

}  // namespace tonic
