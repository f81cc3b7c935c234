tonic_test(chat SOURCES chat_encoder_test.cpp chat_template_test.cpp USES chat)
