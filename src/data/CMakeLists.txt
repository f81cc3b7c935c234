find_package(ZLIB REQUIRED GLOBAL)
find_package(simdjson REQUIRED GLOBAL)
find_library(ZSTD_LIBRARY zstd REQUIRED)

tonic_layer(data
  SOURCES cursor.cpp example_set.cpp excerpt.cpp in_order.cpp packing.cpp source_stream.cpp tally.cpp
          token_stream.cpp train_tokenizer.cpp
          files/byte_stream.cpp files/data_file.cpp files/fingerprint.cpp files/glob.cpp files/selection.cpp
          files/sources.cpp
          formats/json_splitter.cpp formats/python_literal.cpp formats/record_reader.cpp formats/splitter.cpp
          formats/table_splitter.cpp formats/text_splitter.cpp
          records/chat_record.cpp records/examples.cpp records/post_training.cpp records/record_layout.cpp
          records/shapes.cpp records/spelled_tokens.cpp records/token_record.cpp
  USES chat hub
  PRIVATE ZLIB::ZLIB simdjson::simdjson ${ZSTD_LIBRARY} ${CMAKE_DL_LIBS})
target_compile_definitions(tonic_data PRIVATE ZLIB_CONST TONIC_PARQUET_MODULE="../lib/tonic/parquet.so")

# Debian has no Apache Arrow, but its own Python wheel carries the C++ libraries, which need no Python.
file(GLOB wheels ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/pyarrow)
if(SKBUILD)  # pip has installed it for the build.
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import pyarrow; print(*pyarrow.__path__, end='')" OUTPUT_VARIABLE wheels)
endif()
find_path(TONIC_PYARROW include/parquet/arrow/reader.h HINTS ${wheels} NO_DEFAULT_PATH
          DOC "The folder of the pyarrow package")
if(NOT TONIC_PYARROW)
  message(WARNING "This build will not read Parquet: set TONIC_PYARROW to the folder of the pyarrow package")
  return()
endif()

file(GLOB arrow_libraries ${TONIC_PYARROW}/libarrow.so.*00 ${TONIC_PYARROW}/libparquet.so.*00)
add_library(tonic_parquet MODULE formats/parquet_module.cpp)
target_include_directories(tonic_parquet PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(tonic_parquet SYSTEM PRIVATE ${TONIC_PYARROW}/include)
target_link_libraries(tonic_parquet PRIVATE ${arrow_libraries})
set_target_properties(tonic_parquet PROPERTIES
  PREFIX "" OUTPUT_NAME parquet LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tonic INSTALL_RPATH $ORIGIN)
add_dependencies(tonic_data tonic_parquet)
install(TARGETS tonic_parquet LIBRARY DESTINATION lib/tonic)
install(FILES ${arrow_libraries} DESTINATION lib/tonic)
