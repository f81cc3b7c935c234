tonic_test(data SOURCES reading_test.cpp token_stream_test.cpp USES data)
target_link_libraries(data_test PRIVATE ZLIB::ZLIB)
