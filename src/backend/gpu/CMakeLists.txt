if(TONIC_HIP)
  include(hip/Hip.cmake)
  return()
elseif(NOT TONIC_CUDA)
  add_library(tonic_backend_gpu INTERFACE)
  return()
endif()

# The runtime is linked statically and cuBLASLt is opened on demand, so the program starts on any machine.
tonic_layer(backend_gpu
  SOURCES
    gpu_backend.cpp staged_upload.cpp
    adjust_logits.cu attention_problem.cu cast.cu column_sums.cu cross_entropy.cu elementwise.cu gather.cu
    general_attention.cu general_product.cu norm.cu norm_grad.cu optimizer.cu orthogonalise.cu qkv_prepare.cu quantize.cu
    relayout.cu rope.cu routing.cu sample.cu softmax.cu
    cuda/cublaslt.cpp cuda/cuda_backend.cpp cuda/status.cpp cuda/tensor_map.cpp
    cuda/cluster_sample.cu cuda/decode_attention.cu cuda/large_mxfp4_product.cu cuda/large_product.cu
    cuda/large_weight_grad.cu cuda/mma_attention.cu cuda/mxfp4_product.cu cuda/quantize_input.cu cuda/skinny_product.cu
    cuda/split_attention.cu cuda/wgmma_attention.cu cuda/wgmma_attention_grad.cu cuda/wgmma_product.cu
  USES ops
  PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
target_compile_definitions(tonic_backend_gpu INTERFACE TONIC_WITH_CUDA)
set_target_properties(tonic_backend_gpu PROPERTIES POSITION_INDEPENDENT_CODE ON)  # For the kernel library.

# Only its header: nccl.cpp loads the library when it is first needed. `./dev` installs NVIDIA's wheel for it.
if(NOT TONIC_KERNELS_ONLY)
  file(GLOB wheel ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/nvidia/nccl/include)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} PATHS ${wheel} REQUIRED)
  target_sources(tonic_backend_gpu PRIVATE nccl.cpp)
  target_include_directories(tonic_backend_gpu SYSTEM PRIVATE $<$<COMPILE_LANGUAGE:CXX>:${NCCL_INCLUDE_DIR}>)
endif()
