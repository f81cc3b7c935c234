#pragma once

// Turns a __global__ function and an op's tensors into a Kernel.

#include <algorithm>
#include <string>
#include <type_traits>
#include <vector>

#include "backend/gpu/platform.cuh"
#include "core/floats.h"
#include "core/sizes.h"
#include "ops/backend.h"

namespace tonic::gpu {

// How a kernel sees a Tensor. Row offsets are 64-bit, so tensors may pass 2^31 elements.
template <class T>
struct Matrix {
  T* data;
  int64_t rows;
  int64_t cols;

  Matrix(const Tensor& tensor) : data(tensor.data<T>()), rows(tensor.rows), cols(tensor.cols) {}

  __device__ explicit operator bool() const { return data != nullptr; }
  __device__ T* operator[](int64_t row) const { return data + row * cols; }
};

// As an argument of bind_kernel(): a pointer this many bytes into the kernel's workspace.
struct Workspace {
  int64_t offset = 0;
};

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
};

inline dim3 blocks(int64_t x, int64_t y = 1) { return {static_cast<unsigned>(x), static_cast<unsigned>(y)}; }

// Enough threads for each to take one of a row's items, if a block can have that many.
inline int threads_for(int64_t items) { return std::min<int64_t>(round_up(items, kWave), kMaxThreads); }

template <int N>
Grid block_per_row(const Tensor& tensor) {
  return {blocks(tensor.rows), threads_for(tensor.cols / N)};
}

template <class Parameter, class Argument>
Parameter resolve(const Argument& argument, std::byte* workspace) {
  if constexpr (std::is_same_v<Argument, Workspace>) {
    return reinterpret_cast<Parameter>(workspace + argument.offset);
  } else if constexpr (std::is_pointer_v<Parameter>) {
    return argument.template data<std::remove_pointer_t<Parameter>>();
  } else {
    return Parameter(argument);
  }
}

// Each argument becomes the kernel's parameter at launch, when tensors have their addresses: a Tensor turns
// into a Matrix or a pointer, whichever the kernel declares.
template <class... Parameters, class... Arguments>
Kernel bind_kernel(std::string name, const Device& device, void (*kernel)(Parameters...), Grid grid,
                   const Arguments&... arguments) {
  allow_shared(kernel, grid.shared_bytes);
  return {std::move(name), [=](std::byte* workspace) {
            enqueue(device, kernel, grid.blocks, grid.threads, grid.shared_bytes,
                    resolve<Parameters>(arguments, workspace)...);
          }};
}

// Kernels that run in turn, under the first one's name, and share a workspace.
inline Kernel in_turn(int64_t workspace_bytes, std::vector<Kernel> kernels) {
  std::string name = kernels.front().name;
  const auto launch = [kernels = std::move(kernels)](std::byte* workspace) {
    for (const Kernel& kernel : kernels) kernel.launch(workspace);
  };
  return {std::move(name), launch, workspace_bytes};
}

// The dtypes that a kernel is compiled for. A model runs in bf16 or f32, and the kernel library adds f16.
enum class Dtypes { model, library };

template <Dtypes kDtypes = Dtypes::model, class Build>
Kernel for_dtype(DType dtype, const Build& build) {
  if constexpr (kDtypes == Dtypes::library) {
    if (dtype == DType::f16) return build(F16{});
  }
  return dtype == DType::bf16 ? build(Bf16{}) : build(float{});
}

template <class T, int N>
struct Packing {};

// Calls build(Packing<T, N>), where a thread should move N elements at once: 16 bytes if `width` allows it,
// and otherwise one. The choice depends on the width alone, as any order of summation must.
template <Dtypes kDtypes = Dtypes::model, class Build>
Kernel for_packing(DType dtype, int64_t width, const Build& build) {
  return for_dtype<kDtypes>(dtype, [&]<class T>(T) {
    constexpr int N = 16 / sizeof(T);
    return width % N == 0 ? build(Packing<T, N>{}) : build(Packing<T, 1>{});
  });
}

}  // namespace tonic::gpu
