tonic_layer(ops SOURCES backend.cpp check.cpp cost.cpp host_backend.cpp pool.cpp tensor.cpp unfused.cpp USES core)
