#pragma once

// Many LoRA adapters on one base, in one batch. Each has a slot, and the slots of a projection are stacked as
// experts are. A batch's rows are sorted by slot, so the trainer's own GEMMs serve them all, given offsets.
// Each row then has the bits that the trainer gives it. Slot 0 is all zeros, for the rows that have no
// adapter.

#include <functional>
#include <map>
#include <vector>

#include "model/model.h"
#include "program/program.h"

namespace tonic {

class AdapterBank {
 public:
  // One adapter's slot for each projection, as the device takes it.
  struct Factors {
    std::vector<std::byte> a;
    std::vector<std::byte> scale;
    std::vector<std::byte> b;
  };
  using Contents = std::map<int, Factors>;  // By parameter.

  // Reads all of one of an adapter's trained_tensors().
  using FactorReader = std::function<void(int index, int64_t first_row, int64_t rows, float* values)>;

  // It has slots 1 to `adapters`, each with room for the pairs of any of `shapes`. It allocates nothing yet.
  AdapterBank(const Model& base, int adapters, std::span<const LoraSpec> shapes);

  int adapters() const { return adapters_; }
  int64_t bytes() const { return pool_.bytes(); }
  void allocate() { pool_.allocate(); }

  bool has_room_for(const LoraSpec& lora) const;

  // Any thread may do this. The adapter has pairs alone, and there is room for them.
  Contents contents_of(const LoraSpec& lora, const FactorReader& read) const;

  void upload(int slot, const Contents& contents) const;

  // Adds the adapters to the projections of a program. `offsets` is i32 [adapters + 2, 1], as in Linear.
  Program adapting(Program program, const Tensor& offsets) const;

 private:
  const Model& base_;
  int adapters_;
  Pool pool_;
  std::map<int, LoraWeights> stacks_;  // By parameter.
};

}  // namespace tonic
