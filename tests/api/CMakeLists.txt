tonic_test(api SOURCES api_test.cpp USES kernels)
