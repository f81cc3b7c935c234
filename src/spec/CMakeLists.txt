tonic_layer(spec SOURCES model_spec.cpp parameters.cpp rotary.cpp USES core)
