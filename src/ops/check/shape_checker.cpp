#include "ops/check/shape_checker.h"

#include "core/error.h"

namespace tonic {

void ShapeChecker::reject(Name name, const Tensor& tensor, std::string_view wanted) const {
  fail("{}: {} must be {}, but is {}", op_name_, name, wanted, tensor.describe());
}

void ShapeChecker::shape(Name name, const Tensor& tensor, DType dtype, int64_t rows, int64_t cols,
                         bool may_be_packed) const {
  const bool matches = tensor && tensor.dtype == dtype && tensor.rows == rows && tensor.cols == cols;
  if (!matches || (tensor.packed && !may_be_packed)) {
    reject(name, tensor, fmt::format("{}[{}, {}]", name_of(dtype), rows, cols));
  }
  if (tensor.count() == 0) reject(name, tensor, "non-empty");
}

void ShapeChecker::encoded(Name name, const EncodedTensor& tensor, DType plain, int64_t rows, int64_t cols,
                           bool may_be_packed) const {
  const Encoding& encoding = tensor.encoding;
  if (encoding.is_plain()) return shape(name, tensor, plain, rows, cols, may_be_packed);
  shape(name, tensor, encoding.code_type(), rows, encoding.code_cols(cols), may_be_packed);
  shape("scales", tensor.scales, encoding.scale_type(), rows, encoding.scale_cols(cols), may_be_packed);
}

void ShapeChecker::like(Name name, const Tensor& tensor, const Tensor& model) const {
  shape(name, tensor, model.dtype, model.rows, model.cols);
}

void ShapeChecker::column(Name name, const Tensor& tensor, DType dtype, int64_t rows) const {
  shape(name, tensor, dtype, rows, 1);
}

void ShapeChecker::gradient(Name name, const Tensor& tensor, const Tensor& parameter) const {
  shape(name, tensor, wide_type(parameter.dtype), parameter.rows, parameter.cols);
}

void ShapeChecker::activations(Name name, const Tensor& tensor) const {
  if (size_of(tensor.dtype) != 2 && tensor.dtype != wide_type(tensor.dtype))
    reject(name, tensor, "bf16, f16, f32 or f64");
  like(name, tensor, tensor);
}

void ShapeChecker::groups(const Heads& heads) const {
  require(heads.kv > 0 && heads.query % heads.kv == 0, "{}: {} query heads cannot share {} key heads",
          op_name_, heads.query, heads.kv);
}

void ShapeChecker::fused(Name name, const Tensor& tensor, const Heads& heads, int64_t width) const {
  groups(heads);
  require(heads.dim % 2 == 0, "{}: heads of dimension {} cannot be rotated", op_name_, heads.dim);
  activations(name, tensor);
  shape(name, tensor, tensor.dtype, tensor.rows, width);
}

int64_t ShapeChecker::experts_in(const Tensor& offsets) const {
  if (!offsets) return 1;
  column("offsets", offsets, DType::i32, offsets.rows);
  return offsets.rows - 1;
}

void check(const Op& op) { std::visit(ShapeChecker(name_of(op)), op); }

}  // namespace tonic
