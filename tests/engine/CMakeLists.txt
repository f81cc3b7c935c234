tonic_test(engine SOURCES model_runner_test.cpp recapture_test.cpp scheduler_test.cpp USES backend engine)
