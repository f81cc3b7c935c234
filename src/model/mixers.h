#pragma once

// The blocks in which a token sees the tokens before it, up to their output projections.

#include <map>

#include "model/emitter.h"

namespace tonic {

class MixerEmitter : Emitter {
 public:
  struct Mixed {
    Tensor values;
    Role projection;  // That takes them back to the residual stream.
  };

  MixerEmitter(Program& program, const Model& model, const BatchInputs& batch, const KvCache* cache)
      : Emitter(program, model), batch_(batch), cache_(cache) {}

  Mixed emit(int layer, const Tensor& x);

  // What attention would take.
  Tensor emit_qkv(int layer, const Tensor& x) { return prepare_qkv(layer, project(x, Role::qkv, layer)); }

  // No more than it takes to extend the cache.
  void emit_for_cache(int layer, const Tensor& x);

 private:
  Mixed mix(const AttentionSpec& spec, int layer, const Tensor& x);
  Mixed mix(const DeltaNetSpec& spec, int layer, const Tensor& x);
  Tensor prepare_qkv(int layer, const Tensor& projected);
  Tensor copied(const Tensor& x, const RowCopy& rows);
  PageInputs page_inputs(int layer) const;

  const BatchInputs& batch_;
  const KvCache* cache_;
  std::map<int, Tensor> prepared_;  // Each layer's q, k and v, for the layers that share them.
};

}  // namespace tonic
