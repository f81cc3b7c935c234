tonic_layer(backend SOURCES connect.cpp open.cpp USES parallel backend_ref backend_cpu backend_gpu)
