tonic_layer(backend_cpu SOURCES copying.cpp cpu_backend.cpp divergence.cpp packing.cpp routing.cpp sampling.cpp USES ops)

# Compiles the vector kernels into the namespace of one instruction set, with the flags that follow its name.
function(tonic_cpu_kernels isa)
  add_library(tonic_cpu_${isa} OBJECT simd/kernels.cpp)
  target_compile_definitions(tonic_cpu_${isa} PRIVATE TONIC_ISA=${isa})
  # In any build type: the kernels unroll their own loops, but need their vocabulary inlined.
  target_compile_options(tonic_cpu_${isa} PRIVATE -O2 ${ARGN})
  target_link_libraries(tonic_cpu_${isa} PRIVATE tonic_ops)
  target_sources(tonic_backend_cpu PRIVATE $<TARGET_OBJECTS:tonic_cpu_${isa}>)
endfunction()

tonic_cpu_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  tonic_cpu_kernels(avx2 ${avx2})
  tonic_cpu_kernels(avx512 ${avx512})
  tonic_cpu_kernels(avx512_bf16 ${avx512} -mavx512bf16 -mavx512vnni)
  # Instrumenting and testing a set takes minutes, and the sanitizers see the same source in avx2.
  foreach(isa portable avx512 avx512_bf16)
    target_compile_options(tonic_cpu_${isa} PRIVATE -fno-sanitize=all)
  endforeach()
endif()
