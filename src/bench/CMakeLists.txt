tonic_layer(bench
  SOURCES inference.cpp kernels.cpp masks.cpp model_work.cpp op_table.cpp rl.cpp serve.cpp train.cpp workload.cpp
  USES runtime)
