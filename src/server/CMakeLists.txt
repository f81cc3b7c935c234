find_package(Boost 1.81 REQUIRED CONFIG GLOBAL)

tonic_layer(server
  SOURCES api/access.cpp api/api.cpp api/api_client.cpp api/dispatcher.cpp api/job.cpp api/metrics.cpp
          api/model_list.cpp api/page.cpp api/routes.cpp
          dialect/api_error.cpp dialect/block_writer.cpp dialect/completions_reply.cpp dialect/messages_reply.cpp
          dialect/messages_request.cpp dialect/response_store.cpp dialect/responses_reply.cpp
          dialect/responses_request.cpp dialect/scored_prompt.cpp dialect/tokenization.cpp dialect/transcript.cpp
          dialect/translation.cpp
          http/http.cpp http/lazy_json.cpp http/log.cpp http/work_lanes.cpp
          reply/call_reader.cpp reply/choice.cpp reply/harmony_parser.cpp reply/literal_reader.cpp
          reply/markup_match.cpp reply/stop_filter.cpp reply/tag_parser.cpp reply/tagged_reader.cpp
          reply/value_types.cpp
          request/answer_format.cpp request/completion.cpp request/conversation.cpp request/reply_grammar.cpp
          request/reply_rules.cpp request/request_body.cpp request/served_model.cpp request/settings.cpp
          request/tools.cpp
  USES chat engine grammar
  PRIVATE Boost::headers)

include(page/embed.cmake)
