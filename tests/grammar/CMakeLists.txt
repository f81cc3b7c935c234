tonic_test(grammar SOURCES matcher_test.cpp schema_test.cpp USES grammar)
