tonic_layer(ops
  SOURCES backend.cpp cost.cpp host_backend.cpp op.cpp pool.cpp tensor.cpp
          check/collective.cpp check/forward.cpp check/library.cpp check/routing.cpp check/shape_checker.cpp
          check/training.cpp
  USES core)
