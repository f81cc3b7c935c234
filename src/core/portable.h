#pragma once

// Marks scalar code that the host and the GPU kernels share, so that both round at the same points.
#if defined(__CUDACC__) || defined(__HIP__)
#define TONIC_PORTABLE __host__ __device__ __forceinline__
#else
#define TONIC_PORTABLE inline __attribute__((always_inline))
#endif
