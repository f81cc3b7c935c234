cmake_minimum_required(VERSION 3.25)
project(tonic VERSION 0.1.0 LANGUAGES CXX)

option(TONIC_CUDA "Build the CUDA back end" OFF)
option(TONIC_KERNELS_ONLY "Build the kernel library alone" OFF)
option(TONIC_TESTS "Build the tests" ON)
set(TONIC_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined")

include(cmake/Toolchain.cmake)
include(cmake/Layers.cmake)

foreach(layer core ops backend/cpu program api)
  add_subdirectory(src/${layer})
endforeach()
add_subdirectory(bindings/torch)
if(TONIC_KERNELS_ONLY)
  return()
endif()

foreach(layer spec backend/ref backend/gpu backend model checkpoint text grammar hub data engine train server)
  add_subdirectory(src/${layer})
endforeach()
add_subdirectory(cli)
include(cmake/Packaging.cmake)

if(TONIC_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
