#pragma once

#include <optional>
#include <span>
#include <vector>

#include "checkpoint/row_blocks.h"
#include "core/files.h"
#include "model/model.h"
#include "program/program.h"
#include "train/step/muon.h"

namespace tonic {

enum class Slot : uint8_t { master, first_moment, second_moment };

// Gives some rows of a trained() tensor's state.
using StateReader = std::function<void(Slot slot, int index, int64_t first_row, int64_t rows, float* values)>;

// The optimizer's state on the device: for each of the model's trained() tensors a gradient, moments and a
// master, all f32 or all bf16. Weights of that dtype are their own masters; others are always the masters,
// rounded. A rank has the state of the rows that it owns.
class Optimizer {
 public:
  // With a momentum, Muon updates the layers' projections. AdamW updates everything else.
  Optimizer(Pool& pool, Model& model, std::optional<float> muon_momentum = {}, DType state = DType::f32);

  DType dtype() const { return all_gradients_.dtype; }

  // Whole up to ZeRO's stage 1. From there on they too have only the rows that are owned.
  std::span<const Tensor> gradients() const { return gradients_; }

  // Takes the norm of all the gradients into `gradient_norm`, applies them and leaves them zero.
  Program update_program(const Tensor& gradient_norm) const;
  void set_controls(const AdamControls& controls);

  // Sets the masters, and the model's weights from them. It comes before the first update.
  void load_weights(const RowReader& read_rows);

  // Reads those of the rows that this rank owns, and returns how many values they have.
  int64_t read_owned(Slot slot, int index, int64_t first_row, int64_t rows, float* values) const;

  // The file has whole tensors, whoever owns them.
  int64_t moment_bytes() const;
  void save_moments(const Path& file, const StateReader& read) const;
  void load_moments(const Path& file);

 private:
  // Its tensors are absent if the rank owns no rows.
  struct State {
    bool by_muon;
    int64_t first_draw;  // Its first element's place in the whole model, so that ranks do not matter.
    Tensor gradient;
    Tensor master;
    Tensor rounded;  // The model's weight, unless that is the master.
    Tensor first;
    Tensor second;    // Muon has none.
    Tensor diagonal;  // For a LoRA B of several blocks: see keep_diagonal().

    const Tensor& in(Slot slot) const {
      return slot == Slot::master ? master : slot == Slot::first_moment ? first : second;
    }
  };

  void keep_diagonal(Program& program, int index) const;
  std::vector<MuonMatrix> muon_matrices() const;

  // Calls visit(name, slot, index) on each moment, in the order of their file.
  template <class Visit>
  void for_each_moment(const Visit& visit) const;

  Model& model_;
  std::optional<float> muon_momentum_;
  Tensor controls_;       // AdamW's record, Muon's, and AdamW's for token rows.
  Tensor all_gradients_;  // Each of gradients_ is a part of it, so that one op takes the norm.
  std::vector<Tensor> gradients_;
  std::vector<State> states_;
};

}  // namespace tonic
