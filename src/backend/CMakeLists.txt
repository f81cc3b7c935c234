tonic_layer(backend SOURCES open.cpp USES backend_ref backend_cpu backend_gpu)
