tonic_test(data SOURCES corpus_test.cpp packer_test.cpp USES data)
