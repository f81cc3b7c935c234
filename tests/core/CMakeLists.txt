tonic_test(core SOURCES cgroups_test.cpp core_test.cpp encoding_test.cpp USES core)
