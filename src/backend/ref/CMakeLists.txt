tonic_layer(backend_ref SOURCES forward.cpp reference.cpp training.cpp USES ops)
