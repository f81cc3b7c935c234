tonic_layer(grammar
  SOURCES characters.cpp constraints.cpp grammar.cpp json_syntax.cpp matcher.cpp numbers.cpp regex.cpp rules.cpp
          schema.cpp vocabulary.cpp
  USES text)
