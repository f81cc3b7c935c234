set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Most of a file's compile time goes on its headers, so each layer is compiled as one file.
option(CMAKE_UNITY_BUILD "Compile each layer as one file" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# -O3 costs compile time and gains nothing: the kernels unroll and vectorise themselves.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

# The numerics contract needs every fused multiply-add to be one that the source spells out.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno>")

# The layers are linked into shared libraries too.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>")

# GCC 12 reports overlaps and overflows that do not exist inside std::string at -O2 (GCC bug 105329).
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
                    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>")

# GCC takes the sources of a unity build for headers, in which a private type is a mistake.
if(CMAKE_UNITY_BUILD)
  add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>")
endif()

if(TONIC_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${TONIC_SANITIZE};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${TONIC_SANITIZE})
endif()

# With a base folder, the builds for different devices share what they compile alike.
find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

if(TONIC_CUDA AND TONIC_HIP)
  message(FATAL_ERROR "A build has one GPU back end: turn off TONIC_CUDA or TONIC_HIP")
elseif(TONIC_CUDA)
  include(${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake)
  enable_language(CUDA)
  find_package(CUDAToolkit 12.8 REQUIRED GLOBAL)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake 3.25 does not know it.
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_EXTENSIONS OFF)
  string(APPEND CMAKE_CUDA_FLAGS " --fmad=false --expt-relaxed-constexpr --compress-mode=size --Werror=all-warnings")
endif()
