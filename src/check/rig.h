#pragma once

#include <deque>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/random.h"
#include "model/batch.h"
#include "program/executable.h"

namespace tonic {

// A weight's `packing` is one of these, or the number of experts whose matrices it packs.
constexpr int64_t kRowMajor = 0;
constexpr int64_t kPacked = 1;

struct StrayWrite : Error {
  explicit StrayWrite(Kernel kernel)
      : Error(fmt::format("{} wrote outside its tensor", kernel.name)), writer(std::move(kernel)) {}

  Kernel writer;  // The first to use the tensor.
};

// Sets one case up on one back end. Every tensor lies between guard bands, and guard bands, outputs and
// workspaces start as NaN, so a stray read or write or a missed element shows.
class Rig {
 public:
  struct Result {
    std::string name;
    int64_t cols;
    double tolerance;  // On the error of each row, relative to its length.
    std::vector<double> values;
    Kernel writer;  // Of a tensor that several kernels write, the first.
  };

  // Inputs are values that `precision` can hold, stored as `dtype`: the reference gets the same ones in f64.
  // It also quantizes activations wherever the device under test does, which `arithmetic` describes.
  Rig(Backend& backend, DType dtype, DType precision, DeviceInfo arithmetic)
      : backend_(backend), dtype_(dtype), precision_(precision), arithmetic_(std::move(arithmetic)) {}
  Rig(Backend& backend, DType dtype) : Rig(backend, dtype, dtype, backend.info()) {}

  DType dtype() const { return dtype_; }
  DType precision() const { return precision_; }
  DType wide() const { return wide_type(dtype_); }
  bool multiplies_in_fp8(const Encoding& weight) const { return arithmetic_.multiplies_in_fp8(weight); }

  Tensor activations(int64_t rows, int64_t cols, double deviation = 1, double mean = 0);
  EncodedTensor weight(int64_t rows, int64_t cols, int64_t packing, const Encoding& encoding = {});
  Tensor fp8_codes(int64_t rows, int64_t cols, int64_t packing);
  Tensor floats(DType dtype, int64_t rows, int64_t cols, double deviation = 1, double mean = 0);
  Tensor given(DType dtype, int64_t rows, const std::vector<double>& values, int64_t packing = kRowMajor);
  Tensor poisoned(DType dtype, int64_t rows, int64_t cols);
  Tensor temporary(int64_t rows, int64_t cols) { return program_.temporary(dtype_, rows, cols); }
  std::vector<double> random_ids(int64_t count, int64_t bound);

  // What a Linear with this weight takes for x, which is quantized first if need be.
  EncodedTensor input_for(const EncodedTensor& weight, const Tensor& x);

  template <class Record>
  Tensor records(const std::vector<Record>& values) {
    Tensor tensor = poisoned(DType::i32, std::ssize(values), kWordsIn<Record>);
    backend_.upload(tensor, values.data());
    return tensor;
  }

  // The inputs for a step. Pieces with pages make it a step with a cache.
  BatchInputs batch(const std::vector<Piece>& pieces);

  // Has `tensor` compared after the run. `roundings` counts the times that its values pass through the
  // activations' dtype; with none, only float arithmetic separates it from the reference.
  Tensor expect(const std::string& name, const Tensor& tensor, int roundings) {
    return expect(name, tensor, roundings, precision_);
  }
  Tensor expect(const std::string& name, const Tensor& tensor, int roundings, DType rounded_to);
  Tensor expect_exactly(const std::string& name, const Tensor& tensor);
  Tensor output(const std::string& name, int64_t rows, int64_t cols, int roundings = 1) {
    return expect(name, poisoned(dtype_, rows, cols), roundings);
  }

  template <class TypedOp>
  TypedOp emit(const TypedOp& op) {
    return program_.emit(op);
  }

  // Throws a StrayWrite if a guard band has changed.
  std::vector<Result> run(Fusion fusion = Fusion::on);

  // Those of the last run, in order.
  const std::vector<Kernel>& kernels() const { return kernels_; }

  // How many fewer kernels than ops the last run had.
  int64_t ops_saved() const { return std::ssize(program_.ops()) - std::ssize(kernels_); }

 private:
  std::vector<double> draw(DType precision, int64_t count, double deviation, double mean);
  EncodedTensor rounded_weight(int64_t rows, int64_t cols, int64_t packing, const Encoding& encoding);
  std::byte* guarded(int64_t bytes, bool poison_inside);

  Backend& backend_;
  DType dtype_;
  DType precision_;
  DeviceInfo arithmetic_;
  std::vector<Kernel> kernels_;
  uint64_t draws_ = 0;
  Program program_;
  std::vector<DeviceMemory> memory_;
  std::deque<Pool> pools_;
  std::vector<std::pair<Tensor, const std::byte*>> guard_bands_;  // With the memory that each guards.
  std::vector<std::pair<Tensor, Result>> expected_;
};

// One for each loader that a back end may have.
std::vector<Encoding> integer_encodings();

// For the name of a case.
std::string label_of(const Encoding& encoding);

// Plain, or one of each kind of FP8. A block's scales are widened with its codes unless `whole_blocks`.
std::vector<Encoding> dense_encodings(bool whole_blocks);

}  // namespace tonic
