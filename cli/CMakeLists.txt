find_package(CLI11 REQUIRED)

add_executable(tonic
  bench_inference.cpp bench_kernels.cpp bench_masks.cpp bench_serve.cpp bench_train.cpp chat.cpp device_flags.cpp
  eval.cpp export.cpp flags.cpp generate.cpp inference_flags.cpp inspect.cpp inspect_ranks.cpp local_paths.cpp
  main.cpp model_card.cpp model_source.cpp
  model_work.cpp op_table.cpp output.cpp pull.cpp push.cpp queries.cpp serve.cpp show_data.cpp tokenize.cpp train.cpp
  workload.cpp)
target_link_libraries(tonic PRIVATE tonic_backend tonic_hub tonic_server tonic_train CLI11::CLI11)

# Parsing flags takes no time, but optimising CLI11 does.
set_source_files_properties(flags.cpp inference_flags.cpp PROPERTIES
  COMPILE_OPTIONS -O0 COMPILE_DEFINITIONS TONIC_VERSION="${PROJECT_VERSION}")
