find_package(fmt REQUIRED GLOBAL)
find_package(nlohmann_json REQUIRED GLOBAL)
find_package(Threads REQUIRED GLOBAL)

tonic_layer(core
  SOURCES cgroups.cpp console.cpp dtype.cpp encoding.cpp files.cpp host.cpp json.cpp sizes.cpp thread_pool.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE ${CMAKE_DL_LIBS})

# The kernel library stores nothing, so it builds without xxHash.
if(NOT TONIC_KERNELS_ONLY)
  find_library(XXHASH_LIBRARY xxhash REQUIRED)
  target_sources(tonic_core PRIVATE checksum.cpp)
  target_link_libraries(tonic_core PRIVATE ${XXHASH_LIBRARY})
endif()
