tonic_layer(spec SOURCES model_spec.cpp parameters.cpp USES core)
