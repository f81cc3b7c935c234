tonic_layer(backend SOURCES open.cpp USES backend_ref)
if(TARGET tonic_backend_cpu)
  target_link_libraries(tonic_backend PUBLIC tonic_backend_cpu)
endif()
