tonic_layer(program
  SOURCES backward.cpp executable.cpp fusion.cpp memory_plan.cpp overwriting.cpp program.cpp
  USES ops)
