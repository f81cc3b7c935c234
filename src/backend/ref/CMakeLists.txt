tonic_layer(backend_ref SOURCES forward.cpp library.cpp reference.cpp routing.cpp training.cpp USES ops)
