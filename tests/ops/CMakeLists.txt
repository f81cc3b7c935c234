tonic_test(ops SOURCES cases.cpp ops_test.cpp rig.cpp USES backend model)
