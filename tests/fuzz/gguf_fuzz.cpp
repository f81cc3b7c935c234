// The input is a GGUF file. All that a command would take from it is read: its model, weights and tokenizer.

#include <sys/mman.h>

#include "checkpoint/checkpoint.h"
#include "core/error.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) try {
  static const tonic::Path kFile = fmt::format("/proc/self/fd/{}", memfd_create("input", 0));
  tonic::write_file(kFile, std::string_view(data, size));
  if (!tonic::is_gguf(kFile)) return -1;

  const tonic::Checkpoint checkpoint(kFile);
  const tonic::RowReader read_rows = checkpoint.rows();
  for (int index = 0; const tonic::Parameter& parameter : tonic::ParameterTable(checkpoint.config().spec)) {
    std::vector<float> values(parameter.count());
    read_rows(index++, 0, parameter.rows, values.data());
  }
  const tonic::Tokenizer tokenizer = checkpoint.gguf()->tokenizer();
  tokenizer.decode(tokenizer.encode("a b ab"));
  return 0;
} catch (const tonic::Error&) {
  return 0;
}
