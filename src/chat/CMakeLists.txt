tonic_layer(chat
  SOURCES chat_encoder.cpp chat_template.cpp conversation.cpp fitting.cpp flagged_text.cpp markup.cpp
          markup_inference.cpp parameters.cpp traits.cpp turns.cpp
          jinja/builtins.cpp jinja/interpreter.cpp jinja/lexer.cpp jinja/methods.cpp jinja/operators.cpp
          jinja/parser.cpp jinja/printing.cpp jinja/text.cpp jinja/value.cpp
  USES text
  PRIVATE Boost::headers)
