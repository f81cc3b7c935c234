find_package(Boost 1.81 REQUIRED CONFIG GLOBAL)

tonic_layer(server
  SOURCES access.cpp answer_format.cpp api.cpp api_client.cpp api_error.cpp call_reader.cpp choice.cpp completion.cpp
          conversation.cpp dispatcher.cpp harmony_parser.cpp http.cpp job.cpp lazy_json.cpp log.cpp metrics.cpp
          page.cpp reply_grammar.cpp request_body.cpp routes.cpp schema.cpp scored_prompt.cpp served_model.cpp
          settings.cpp stop_filter.cpp tag_parser.cpp tokenization.cpp tools.cpp work_lanes.cpp
  USES chat engine grammar
  PRIVATE Boost::headers)

# The chat page's files become string literals.
foreach(file index.html chat.css chat.js)
  file(READ page/${file} ${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/${file})
endforeach()
configure_file(page/page_files.h.in page_files.h @ONLY)
target_include_directories(tonic_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
