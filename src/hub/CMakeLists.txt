find_package(OpenSSL REQUIRED GLOBAL COMPONENTS Crypto)
# Only its headers: http.cpp loads the library when it is first needed.
find_path(CURL_INCLUDE_DIR curl/curl.h REQUIRED)

tonic_layer(hub
  SOURCES block_cache.cpp dataset.cpp http.cpp hub.cpp push.cpp remote_repo.cpp repo_cache.cpp repo_id.cpp
          settings.cpp writable_repo.cpp
  USES core
  PRIVATE OpenSSL::Crypto ${CMAKE_DL_LIBS})
target_include_directories(tonic_hub SYSTEM PRIVATE ${CURL_INCLUDE_DIR})
