tonic_test(server
  SOURCES access_test.cpp api_test.cpp lazy_json_test.cpp reply_parser_test.cpp response_store_test.cpp stop_filter_test.cpp
          work_lanes_test.cpp
  USES server)
