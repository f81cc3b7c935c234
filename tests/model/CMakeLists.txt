tonic_test(model SOURCES model_test.cpp runs.cpp USES backend model)
