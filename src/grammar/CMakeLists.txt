tonic_layer(grammar
  SOURCES budget.cpp characters.cpp constraints.cpp document.cpp formats.cpp grammar.cpp json_syntax.cpp matcher.cpp
          numbers.cpp overlap.cpp regex.cpp rules.cpp schema.cpp type_compiler.cpp vocabulary.cpp
  USES text)
