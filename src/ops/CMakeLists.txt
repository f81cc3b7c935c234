tonic_layer(ops
  SOURCES backend.cpp check.cpp cost.cpp host_backend.cpp op.cpp pool.cpp tensor.cpp
  USES core)
