tonic_test(data SOURCES formats_test.cpp reading_test.cpp selection_test.cpp shapes_test.cpp token_stream_test.cpp USES data)
target_link_libraries(data_test PRIVATE ZLIB::ZLIB)
