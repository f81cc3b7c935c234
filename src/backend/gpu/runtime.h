#pragma once

// The vendor's runtime, for host code that serves both. HIP's calls are CUDA's under another prefix, so
// GPU_API(Malloc) is cudaMalloc or hipMalloc. The vendor's header also supplies require_success().

#ifdef TONIC_WITH_HIP
#include "backend/gpu/hip/runtime.h"
#define GPU_RUNTIME "HIP"
#else
#include "backend/gpu/cuda/status.h"
#define GPU_RUNTIME "CUDA"
#endif
