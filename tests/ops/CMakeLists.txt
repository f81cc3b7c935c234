tonic_test(ops
  SOURCES attention_cases.cpp decoding_test.cpp fp8_training_test.cpp fusion_test.cpp library_cases.cpp ops_test.cpp product_cases.cpp product_test.cpp
    rig.cpp routing_cases.cpp row_cases.cpp
  USES backend model)

if(TONIC_CUDA)
  tonic_test(tiles SOURCES tiles_test.cu USES backend_gpu)
endif()
