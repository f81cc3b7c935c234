#pragma once

#include <span>
#include <vector>

#include "checkpoint/row_blocks.h"
#include "core/files.h"
#include "model/model.h"
#include "program/program.h"

namespace tonic {

// AdamW's state on the device: for each parameter a gradient, two moments and a master, all f32. An f32
// model's weights are their own masters; a bf16 model's are always the masters, rounded.
class Optimizer {
 public:
  Optimizer(Pool& pool, Model& model);

  std::span<const Tensor> gradients() const { return gradients_; }

  // Takes the norm of all the gradients into `gradient_norm`, applies them and leaves them zero.
  Program update_program(const Tensor& gradient_norm) const;
  void set_controls(const AdamControls& controls);

  // Sets the masters, and the model's weights from them.
  void load_weights(const RowReader& read_rows);
  RowReader masters() const;

  void save_moments(const Path& file) const;
  void load_moments(const Path& file);

 private:
  // Calls visit(name, tensor) on each moment, in the order of their file.
  template <class Visit>
  void for_each_moment(const Visit& visit) const;

  Model& model_;
  Tensor controls_;
  Tensor all_gradients_;  // Each of gradients_ is a part of it, so that one op takes the norm.
  std::vector<Tensor> gradients_;
  std::vector<Tensor> firsts_;
  std::vector<Tensor> seconds_;
  std::vector<Tensor> masters_;
};

}  // namespace tonic
