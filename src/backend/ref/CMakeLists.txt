tonic_layer(backend_ref SOURCES reference.cpp USES ops)
