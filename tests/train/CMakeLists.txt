tonic_test(train SOURCES precision_test.cpp recipe_test.cpp report_test.cpp reward_test.cpp shared_prompts_test.cpp
                   trainer_test.cpp
           USES backend train)
target_compile_definitions(train_test PRIVATE TONIC_CONFIGS="${PROJECT_SOURCE_DIR}/configs")

# tests/e2e finds it beside the tonic binary.
add_executable(dump_pass dump_pass.cpp)
target_link_libraries(dump_pass PRIVATE tonic_backend tonic_train)
