tonic_test(text SOURCES chat_template_test.cpp pair_counts_test.cpp tokenizer_test.cpp USES text)
