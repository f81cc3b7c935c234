tonic_test(program SOURCES memory_plan_test.cpp USES program)
