find_package(ZLIB REQUIRED GLOBAL)
find_package(simdjson REQUIRED GLOBAL)
find_library(ZSTD_LIBRARY zstd REQUIRED)

tonic_layer(data
  SOURCES byte_stream.cpp chat_record.cpp cursor.cpp data_file.cpp examples.cpp excerpt.cpp fingerprint.cpp glob.cpp
          in_order.cpp json_splitter.cpp known_datasets.cpp packing.cpp python_literal.cpp record_layout.cpp
          record_reader.cpp selection.cpp shapes.cpp source_stream.cpp sources.cpp spelled_tokens.cpp splitter.cpp
          table_splitter.cpp tally.cpp text_splitter.cpp token_record.cpp token_stream.cpp train_tokenizer.cpp
  USES chat hub
  PRIVATE ZLIB::ZLIB simdjson::simdjson ${ZSTD_LIBRARY} ${CMAKE_DL_LIBS})
target_compile_definitions(tonic_data PRIVATE ZLIB_CONST TONIC_PARQUET_MODULE="../lib/tonic/parquet.so")

# Debian has no Apache Arrow, but its own Python wheel carries the C++ libraries, which need no Python.
file(GLOB wheels ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/pyarrow)
find_path(TONIC_PYARROW include/parquet/arrow/reader.h HINTS ${wheels} NO_DEFAULT_PATH
          DOC "The folder of the pyarrow package")
if(NOT TONIC_PYARROW)
  message(WARNING "This build will not read Parquet: set TONIC_PYARROW to the folder of the pyarrow package")
  return()
endif()

file(GLOB arrow_libraries ${TONIC_PYARROW}/libarrow.so.*00 ${TONIC_PYARROW}/libparquet.so.*00)
add_library(tonic_parquet MODULE parquet_module.cpp)
target_include_directories(tonic_parquet PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(tonic_parquet SYSTEM PRIVATE ${TONIC_PYARROW}/include)
target_link_libraries(tonic_parquet PRIVATE ${arrow_libraries})
set_target_properties(tonic_parquet PROPERTIES
  PREFIX "" OUTPUT_NAME parquet LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tonic INSTALL_RPATH $ORIGIN)
add_dependencies(tonic_data tonic_parquet)
install(TARGETS tonic_parquet LIBRARY DESTINATION lib/tonic)
install(FILES ${arrow_libraries} DESTINATION lib/tonic)
