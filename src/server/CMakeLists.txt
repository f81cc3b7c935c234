find_package(Boost 1.81 REQUIRED CONFIG GLOBAL)

tonic_layer(server
  SOURCES api/access.cpp api/api.cpp api/api_client.cpp api/api_error.cpp api/dispatcher.cpp api/job.cpp api/metrics.cpp
          api/page.cpp api/routes.cpp api/schema.cpp api/scored_prompt.cpp api/tokenization.cpp
          http/http.cpp http/lazy_json.cpp http/log.cpp http/work_lanes.cpp
          reply/call_reader.cpp reply/choice.cpp reply/harmony_parser.cpp reply/stop_filter.cpp reply/tag_parser.cpp
          request/answer_format.cpp request/completion.cpp request/conversation.cpp request/reply_grammar.cpp
          request/request_body.cpp request/served_model.cpp request/settings.cpp request/tools.cpp
  USES chat engine grammar
  PRIVATE Boost::headers)

include(page/embed.cmake)
