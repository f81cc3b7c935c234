#pragma once

#include <string>

#include <zlib.h>

#include "support/expect_error.h"
#include "support/scratch_folder.h"
#include "text/bpe_trainer.h"

namespace tonic {

// A folder to write data into, and a tokenizer of bytes with a ChatML template.
class DataTest : public ::testing::Test {
 protected:
  // Compresses the contents if the name ends with .gz.
  std::string write(const Path& name, const std::string& contents) const {
    const Path path = folder / name;
    std::filesystem::create_directories(path.parent_path());
    if (name.extension() == ".gz") {
      gzFile file = gzopen(path.c_str(), "wb1");
      gzwrite(file, contents.data(), contents.size());
      gzclose(file);
    } else {
      write_file(path, contents);
    }
    return path;
  }

  ScratchFolder folder;
  Tokenizer bytes = train_bpe({}, kMinTrainedVocab);
};

}  // namespace tonic
