cmake_minimum_required(VERSION 3.25)
project(tonic VERSION 0.1.0 LANGUAGES CXX)

option(TONIC_CUDA "Build the CUDA back end" OFF)
option(TONIC_TESTS "Build the tests" ON)
set(TONIC_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined")

include(cmake/Toolchain.cmake)
include(cmake/Layers.cmake)

# Bottom to top: a layer may use only those before it.
foreach(layer
    core spec ops backend/ref backend/cpu backend/gpu backend program model checkpoint text grammar hub data engine train
    server)
  add_subdirectory(src/${layer})
endforeach()
add_subdirectory(cli)

if(TONIC_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
