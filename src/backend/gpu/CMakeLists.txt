if(TONIC_HIP)
  include(hip/Hip.cmake)
  return()
elseif(NOT TONIC_CUDA)
  add_library(tonic_backend_gpu INTERFACE)
  return()
endif()

# The runtime is linked statically and cuBLASLt is opened on demand, so the program starts on any machine.
tonic_layer(backend_gpu
  SOURCES gpu_backend.cpp
          cuda/card.cpp cuda/cuda_backend.cpp
          cuda/attention/mma.cu cuda/attention/mma_decode.cu cuda/attention/mma_grad.cu
          cuda/delta_net/keys_grad.cu cuda/delta_net/scan.cu
          cuda/gemm/cublaslt.cpp cuda/gemm/mma_family.cpp cuda/gemm/mma_tiled.cu cuda/gemm/quantize_input.cu
          cuda/gemm/streaming.cu cuda/gemm/streaming_integers.cu cuda/gemm/table.cpp cuda/gemm/trial.cu
          delta_net/inputs.cu delta_net/outputs.cu delta_net/problem.cpp delta_net/recurrent.cu
          kernels/adjust_logits.cu kernels/attention_problem.cu kernels/cast.cu kernels/column_sums.cu
          kernels/cross_entropy.cu kernels/divergence.cu kernels/elementwise.cu kernels/gather.cu
          kernels/general_attention.cu
          kernels/general_gemm.cu kernels/norm.cu kernels/norm_grad.cu kernels/optimizer.cu kernels/orthogonalise.cu
          kernels/qkv_prepare.cu kernels/quantize.cu kernels/relayout.cu kernels/rope.cu kernels/routing.cu
          kernels/sample.cu kernels/softmax.cu
  USES ops
  PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
target_compile_definitions(tonic_backend_gpu INTERFACE TONIC_WITH_CUDA)
if(TONIC_FORBID_SPILLS)
  target_compile_options(tonic_backend_gpu PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>)
endif()
set(libraries tonic_backend_gpu)

# These kernels assemble for no other card.
if(TONIC_HOPPER)
  add_library(tonic_hopper OBJECT
    cuda/cluster_sample.cu
    cuda/attention/split.cu cuda/attention/wgmma.cu cuda/attention/wgmma_decode.cu cuda/attention/wgmma_grad.cu
    cuda/gemm/large.cu cuda/gemm/large_weight_grad.cu cuda/gemm/skinny.cu cuda/gemm/tiled.cu
    cuda/gemm/wgmma_family.cpp cuda/gemm/widening_inputs.cu cuda/gemm/widening_many.cu cuda/gemm/widening_one.cu
    cuda/ptx/tensor_map.cpp)
  target_link_libraries(tonic_hopper PRIVATE tonic_ops CUDA::cudart_static)
  set_target_properties(tonic_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_sources(tonic_backend_gpu PRIVATE $<TARGET_OBJECTS:tonic_hopper>)
  set_source_files_properties(cuda/cuda_backend.cpp PROPERTIES COMPILE_DEFINITIONS TONIC_WITH_HOPPER)
  list(APPEND libraries tonic_hopper)
endif()

# Kernels' files have private constants of the same names.
set_target_properties(${libraries} PROPERTIES UNITY_BUILD OFF)

# Only its header: nccl.cpp loads the library when it is first needed. `./dev` installs NVIDIA's wheel for it.
if(NOT TONIC_KERNELS_ONLY)
  file(GLOB wheel ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/nvidia/nccl/include)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} PATHS ${wheel} REQUIRED)
  target_sources(tonic_backend_gpu PRIVATE nccl.cpp)
  target_include_directories(tonic_backend_gpu SYSTEM PRIVATE $<$<COMPILE_LANGUAGE:CXX>:${NCCL_INCLUDE_DIR}>)
endif()
