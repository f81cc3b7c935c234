tonic_test(checkpoint SOURCES checkpoint_test.cpp USES checkpoint)
