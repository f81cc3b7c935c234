# Which cards a CUDA build is for: those that CMAKE_CUDA_ARCHITECTURES names, or else those that are present, or
# else any. Sets TONIC_HOPPER if that includes a Hopper, which has kernels of its own.

# Code for 8.0 also runs on 8.6 and 8.9, and the driver compiles its PTX for any later card.
set(any_card 80 90a-real 120-real)

if(NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE present ERROR_QUIET)
  string(REGEX MATCHALL "(8|9|1[0-9])\\.[0-9]" present "${present}")
  list(REMOVE_DUPLICATES present)
  list(TRANSFORM present REPLACE "9\\.0" "90a")
  list(TRANSFORM present REPLACE "\\." "")
  list(TRANSFORM present APPEND -real)
  set(CMAKE_CUDA_ARCHITECTURES ${present})
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES OR CMAKE_CUDA_ARCHITECTURES STREQUAL "all")
  set(CMAKE_CUDA_ARCHITECTURES ${any_card})
endif()

string(REGEX MATCH "90a" TONIC_HOPPER "${CMAKE_CUDA_ARCHITECTURES}")
