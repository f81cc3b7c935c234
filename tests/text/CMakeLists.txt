tonic_test(text SOURCES pair_counts_test.cpp tokenizer_test.cpp USES text)
