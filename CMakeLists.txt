cmake_minimum_required(VERSION 3.25)
project(tonic VERSION 0.1.0 LANGUAGES CXX)

set(TONIC_ROCM /opt/rocm CACHE PATH "Where ROCm is")

# pip has no presets to choose from, so a wheel includes the back end of the GPU that it finds.
set(has_nvidia OFF)
set(has_gfx942 OFF)
if(SKBUILD)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE gpus ERROR_QUIET)
  execute_process(COMMAND ${TONIC_ROCM}/llvm/bin/amdgpu-arch OUTPUT_VARIABLE amd_gpus ERROR_QUIET)
  if(gpus MATCHES "^([89]|[1-9][0-9])\\.")
    set(has_nvidia ON)
  elseif(amd_gpus MATCHES "^gfx942")
    set(has_gfx942 ON)
  endif()
endif()

option(TONIC_CUDA "Build the CUDA back end" ${has_nvidia})
option(TONIC_HIP "Build the HIP back end instead" ${has_gfx942})
option(TONIC_HIP_EMULATED "Build that for an emulation of its GPU, on the CPU" OFF)
option(TONIC_FORBID_SPILLS "Fail if a CUDA kernel that serves any card spills registers" OFF)
option(TONIC_KERNELS_ONLY "Build the kernel library alone" OFF)
option(TONIC_TESTS "Build the tests" ON)
set(TONIC_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined")

include(cmake/Toolchain.cmake)
include(cmake/Layers.cmake)

foreach(layer core ops backend/cpu backend/gpu program api)
  add_subdirectory(src/${layer})
endforeach()
add_subdirectory(bindings/torch)
if(TONIC_KERNELS_ONLY)
  return()
endif()

foreach(layer spec parallel backend/ref backend model check checkpoint text chat grammar hub data engine train quantize
              server runtime bench)
  add_subdirectory(src/${layer})
endforeach()
add_subdirectory(cli)
add_subdirectory(bindings/python)
include(cmake/Packaging.cmake)

if(TONIC_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
