tonic_test(engine SOURCES model_runner_test.cpp recapture_test.cpp same_bits_test.cpp scheduler_test.cpp
  USES backend engine train)

# For tests/e2e/speculation.
add_executable(dump_drafts dump_drafts.cpp)
target_link_libraries(dump_drafts PRIVATE tonic_runtime)
