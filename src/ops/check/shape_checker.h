#pragma once

// How check() works. Only this folder includes it.

#include <string_view>

#include "ops/op.h"

namespace tonic {

// Each overload of operator() states one op's shapes in terms of its first operand.
class ShapeChecker {
 public:
  explicit ShapeChecker(std::string_view op_name) : op_name_(op_name) {}

  // forward.cpp
  void operator()(const Gather& op) const;
  void operator()(const Add& op) const;
  void operator()(const Norm& op) const;
  void operator()(const Quantize& op) const;
  void operator()(const Linear& op) const;
  void operator()(const QkvPrepare& op) const;
  void operator()(const Attention& op) const;
  void operator()(const Glu& op) const;
  void operator()(const Gelu& op) const;
  void operator()(const CrossEntropy& op) const;
  void operator()(const AdjustLogits& op) const;
  void operator()(const Sample& op) const;
  void operator()(const TopTokens& op) const;

  // collective.cpp
  void operator()(const Collective& op) const;
  void operator()(const Clear& op) const;

  // routing.cpp
  void operator()(const Route& op) const;
  void operator()(const SortRoutes& op) const;
  void operator()(const Dispatch& op) const;
  void operator()(const Combine& op) const;
  void operator()(const CombineGrad& op) const;
  void operator()(const RouteGrad& op) const;
  void operator()(const CountRoutes& op) const;
  void operator()(const BalanceGrad& op) const;

  // training.cpp
  void operator()(const GatherGrad& op) const;
  void operator()(const NormGrad& op) const;
  void operator()(const LinearInputGrad& op) const;
  void operator()(const LinearWeightGrad& op) const;
  void operator()(const BiasGrad& op) const;
  void operator()(const QkvPrepareGrad& op) const;
  void operator()(const AttentionGrad& op) const;
  void operator()(const SinkGrad& op) const;
  void operator()(const GeluGrad& op) const;
  void operator()(const GluGrad& op) const;
  void operator()(const Convert& op) const;
  void operator()(const GradientNorm& op) const;
  void operator()(const AdamW& op) const;
  void operator()(const MuonDirection& op) const;
  void operator()(const Orthogonalise& op) const;
  void operator()(const MuonUpdate& op) const;
  void operator()(const Cast& op) const;
  void operator()(const Fp8Gemm& op) const;

  // library.cpp
  void operator()(const Relayout& op) const;
  void operator()(const Softmax& op) const;
  void operator()(const SoftmaxGrad& op) const;
  void operator()(const Rope& op) const;
  void operator()(const Attend& op) const;
  void operator()(const AttendGrad& op) const;

  void operator()(const FusedOp auto& /*op*/) const {}  // Its parts have passed.

 private:
  using Name = std::string_view;

  [[noreturn]] void reject(Name name, const Tensor& tensor, std::string_view wanted) const;
  void shape(Name name, const Tensor& tensor, DType dtype, int64_t rows, int64_t cols,
             bool may_be_packed = false) const;
  void encoded(Name name, const EncodedTensor& tensor, DType plain, int64_t rows, int64_t cols,
               bool may_be_packed = false) const;
  void like(Name name, const Tensor& tensor, const Tensor& model) const;
  void column(Name name, const Tensor& tensor, DType dtype, int64_t rows) const;
  void gradient(Name name, const Tensor& tensor, const Tensor& parameter) const;
  void activations(Name name, const Tensor& tensor) const;
  void groups(const Heads& heads) const;
  void fused(Name name, const Tensor& tensor, const Heads& heads, int64_t width) const;
  int64_t experts_in(const Tensor& offsets) const;
  void routes(Name name, const Tensor& tensor, const Tensor& places, const Tensor& tokens) const;
  void state(Name name, const Tensor& tensor) const;
  void direction(const Tensor& tensor, const Tensor& its_state) const;
  void laid_out(Name name, const Tensor& tensor, const HeadLayout& layout, DType dtype, int64_t rows,
                int64_t width, int64_t dim) const;

  template <class Record>
  void records(Name name, const Tensor& tensor, int64_t rows) const {
    shape(name, tensor, DType::i32, rows, kWordsIn<Record>);
  }

  // What QkvPrepare shares with its gradient.
  void rotation(const auto& op, const Tensor& qkv) const {
    column("positions", op.positions, DType::i32, qkv.rows);
    shape("rotary", op.rotary, wide_type(qkv.dtype), op.rotary.rows, op.heads.dim);
    if (op.q_gain || op.k_gain) {
      const bool per_head = op.q_gain.cols == op.heads.dim;
      shape("q_gain", op.q_gain, qkv.dtype, 1, per_head ? op.heads.dim : op.heads.q_width());
      shape("k_gain", op.k_gain, qkv.dtype, 1, per_head ? op.heads.dim : op.heads.kv_width());
    }
  }

  // What Attention shares with its gradient.
  void attention(const auto& op) const {
    records<Tile>("tiles", op.tiles, op.tiles.rows);
    column("tile_count", op.tile_count, DType::i32, 1);
    shape("out", op.out, op.qkv.dtype, op.qkv.rows, op.heads.q_width());
    if (op.log_sums) shape("log_sums", op.log_sums, wide_type(op.qkv.dtype), op.qkv.rows, op.heads.query);
  }

  void cache(const auto& op) const {
    const DType dtype = op.cache.dtype == DType::fp8 ? DType::fp8 : op.qkv.dtype;
    shape("cache", op.cache, dtype, op.cache.rows, op.heads.page_elements());
  }

  void optimizer(const auto& op, Name name, const Tensor& first_state) const {
    state(name, first_state);
    records<AdamControls>("controls", op.controls, 1);
    column("gradient_norm", op.gradient_norm, wide_type(first_state.dtype), 1);
  }

  // What the ops that change a master share.
  void descent(const auto& op) const {
    optimizer(op, "master", op.master);
    if (op.weight) shape("weight", op.weight, DType::bf16, op.master.rows, op.master.cols);
  }

  std::string_view op_name_;
};

}  // namespace tonic
