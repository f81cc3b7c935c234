tonic_test(ops
  SOURCES check_test.cpp decoding_test.cpp fp8_training_test.cpp fusion_test.cpp ops_test.cpp product_test.cpp
  USES backend check)

if(TONIC_HOPPER)
  tonic_test(tiles SOURCES tiles_test.cu USES backend_gpu)
  set_target_properties(tiles_test PROPERTIES CUDA_ARCHITECTURES 90a-real)
endif()
