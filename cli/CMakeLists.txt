find_package(CLI11 REQUIRED)

# Parsing flags takes no time, but optimising CLI11 does.
add_library(tonic_flags OBJECT flags.cpp inference_flags.cpp)
target_compile_options(tonic_flags PRIVATE -O0)
target_compile_definitions(tonic_flags PRIVATE TONIC_VERSION="${PROJECT_VERSION}")
target_link_libraries(tonic_flags PUBLIC tonic_bench PRIVATE CLI11::CLI11)

add_executable(tonic chat.cpp check.cpp eval.cpp export.cpp generate.cpp inspect.cpp main.cpp push.cpp ranks.cpp serve.cpp
                     show_data.cpp tokenize.cpp train.cpp)
target_link_libraries(tonic PRIVATE tonic_flags)
