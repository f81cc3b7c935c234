# libFuzzer programs. An input may be refused with an Error; anything else is a fault. They need a recent clang
# and its runtime: on Debian 12, clang-22 and libclang-rt-22-dev.
#
#   CXX=clang++-22 cmake --preset sanitize -B build-fuzz -DTONIC_SANITIZE=fuzzer-no-link,address,undefined
#   ninja -C build-fuzz tokenizer_fuzz && mkdir -p build-fuzz/found
#   build-fuzz/bin/tokenizer_fuzz -max_total_time=600 build-fuzz/found tests/fuzz/seeds/tokenizer
#
# Other builds only compile them, which keeps them in step with the code.
function(tonic_fuzzer name layer)
  if(TONIC_SANITIZE MATCHES fuzzer-no-link)
    add_executable(${name}_fuzz ${name}_fuzz.cpp)
    target_link_options(${name}_fuzz PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name}_fuzz OBJECT ${name}_fuzz.cpp)
  endif()
  target_link_libraries(${name}_fuzz PRIVATE tonic_${layer})
endfunction()

tonic_fuzzer(chat_template chat)
tonic_fuzzer(gguf checkpoint)
tonic_fuzzer(request server)
tonic_fuzzer(safetensors checkpoint)
tonic_fuzzer(schema grammar)
tonic_fuzzer(tokenizer text)
