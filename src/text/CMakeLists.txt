find_package(Boost 1.81 REQUIRED GLOBAL)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)
# Static where possible: distributions disagree on its shared library's version.
find_library(UTF8PROC_LIBRARY NAMES libutf8proc.a utf8proc REQUIRED)

tonic_layer(text
  SOURCES added_tokens.cpp bpe.cpp bpe_trainer.cpp byte_alphabet.cpp declared_tokens.cpp field.cpp normalizer.cpp
          pair_counts.cpp pattern.cpp percent.cpp pre_tokenizer.cpp token_decoder.cpp tokenizer.cpp utf8.cpp
  USES core
  PRIVATE Boost::headers ${PCRE2_LIBRARY} ${UTF8PROC_LIBRARY})
