tonic_test(text SOURCES chat_template_test.cpp tokenizer_test.cpp USES text)
