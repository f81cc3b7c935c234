tonic_layer(backend_ref SOURCES forward.cpp reference.cpp routing.cpp training.cpp USES ops)
