find_package(Boost 1.81 REQUIRED GLOBAL)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)
# Static where possible: distributions disagree on its shared library's version.
find_library(UTF8PROC_LIBRARY NAMES libutf8proc.a utf8proc REQUIRED)

tonic_layer(text
  SOURCES added_tokens.cpp bpe.cpp bpe_trainer.cpp byte_alphabet.cpp chat_answers.cpp chat_template.cpp
          content_parts.cpp declared_tokens.cpp field.cpp normalizer.cpp pair_counts.cpp pattern.cpp
          percent.cpp pre_tokenizer.cpp token_decoder.cpp tokenizer.cpp utf8.cpp
          jinja/builtins.cpp jinja/interpreter.cpp jinja/lexer.cpp jinja/methods.cpp jinja/operators.cpp
          jinja/parser.cpp jinja/printing.cpp jinja/text.cpp jinja/value.cpp
  USES core
  PRIVATE Boost::headers ${PCRE2_LIBRARY} ${UTF8PROC_LIBRARY})
