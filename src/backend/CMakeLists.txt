tonic_layer(backend SOURCES open.cpp USES backend_ref backend_cpu)
if(TONIC_CUDA)
  target_link_libraries(tonic_backend PUBLIC tonic_backend_gpu)
endif()
