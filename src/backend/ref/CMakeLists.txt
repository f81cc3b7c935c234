tonic_layer(backend_ref SOURCES forward.cpp fp8_training.cpp library.cpp reference.cpp routing.cpp training.cpp USES ops)
