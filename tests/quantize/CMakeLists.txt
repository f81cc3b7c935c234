tonic_test(quantize SOURCES gptq_test.cpp USES quantize backend_cpu)
