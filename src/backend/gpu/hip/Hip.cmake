# The HIP back end: this folder's kernels and those that serve both vendors, for gfx942 or for its emulation.

file(GLOB kernels CONFIGURE_DEPENDS delta_net/*.cu kernels/*.cu hip/*.cu)
file(GLOB host_sources CONFIGURE_DEPENDS *.cpp delta_net/*.cpp hip/*.cpp)
if(TONIC_KERNELS_ONLY)
  list(FILTER host_sources EXCLUDE REGEX "/nccl\\.cpp$")  # It needs RCCL's header.
endif()

if(TONIC_HIP_EMULATED)
  set(emulation hip/emulation/instructions.cpp hip/emulation/lanes.cpp hip/emulation/runtime.cpp)
  tonic_layer(backend_gpu SOURCES ${kernels} ${host_sources} ${emulation} USES ops PRIVATE ${CMAKE_DL_LIBS})
  target_include_directories(tonic_backend_gpu PRIVATE hip/emulation)
  # The switch between fibers names AVX2's registers, and the LDS has no constructor to look for.
  target_compile_options(tonic_backend_gpu PRIVATE -march=x86-64-v3 -fno-strict-aliasing -fno-extern-tls-init
                         -fno-semantic-interposition)
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-O1;-w" SKIP_UNITY_BUILD_INCLUSION ON)
else()
  # CMake's own HIP language needs more of ROCm than a compiler, headers and the runtime. A pass "fails" when LDS keeps a
  # kernel from the occupancy that it asks for.
  find_program(TONIC_HIP_COMPILER clang++ PATHS ${TONIC_ROCM}/llvm/bin NO_DEFAULT_PATH REQUIRED)
  find_library(TONIC_HIP_RUNTIME amdhip64 PATHS ${TONIC_ROCM}/lib NO_DEFAULT_PATH REQUIRED)
  foreach(kernel ${kernels})
    cmake_path(GET kernel STEM name)
    add_custom_command(OUTPUT ${name}.o DEPENDS ${kernel} DEPFILE ${name}.d COMMENT "Building gfx942 object ${name}.o"
      COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${TONIC_HIP_COMPILER} -x hip --offload-arch=gfx942 --rocm-path=${TONIC_ROCM}
              -std=c++20 -O3 -ffp-contract=off -fPIC -Wno-pass-failed -DNDEBUG -DTONIC_WITH_HIP -include hip/hip_runtime.h -I${PROJECT_SOURCE_DIR}/src
              -MD -MF ${name}.d -c ${kernel} -o ${name}.o)
    list(APPEND objects ${name}.o)
  endforeach()
  tonic_layer(backend_gpu SOURCES ${objects} ${host_sources} USES ops PRIVATE ${TONIC_HIP_RUNTIME} ${CMAKE_DL_LIBS})
  target_include_directories(tonic_backend_gpu SYSTEM PRIVATE ${TONIC_ROCM}/include)
  target_compile_definitions(tonic_backend_gpu PRIVATE __HIP_PLATFORM_AMD__)
  target_link_options(tonic_backend_gpu INTERFACE LINKER:--allow-shlib-undefined)  # The runtime may bring its own libstdc++.
endif()
target_compile_definitions(tonic_backend_gpu PUBLIC TONIC_WITH_HIP)
