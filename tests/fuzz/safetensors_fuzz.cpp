// The input is a safetensors file. One that starts with "{" is a header, a line end and the data instead, and
// gets the right length put before it: mutations would hardly ever keep a stored length true.

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <numeric>

#include <sys/mman.h>

#include "checkpoint/safetensors.h"
#include "core/error.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) try {
  static const tonic::Path kFile = fmt::format("/proc/self/fd/{}", memfd_create("input", 0));
  std::string contents(data, size);
  if (contents.starts_with('{')) {
    const uint64_t header_bytes = std::min(contents.find('\n'), size - 1) + 1;
    contents.insert(0, reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes);
  }
  tonic::write_file(kFile, contents);

  const tonic::TensorFiles files(kFile);
  for (const auto& [name, tensor] : files.tensors()) {
    // The sanitizers do not see the end of a mapped file.
    if (contents.find(tensor.bytes) == std::string::npos) std::abort();
    const tonic::StoredTensor& readable = files.at(name, tensor.shape);
    std::vector<float> values(
        std::accumulate(tensor.shape.begin(), tensor.shape.end(), size_t{1}, std::multiplies()));
    readable.read(0, std::ssize(values), values.data());
  }
  return 0;
} catch (const tonic::Error&) {
  return 0;
}
