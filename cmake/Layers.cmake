# tonic_layer(NAME [SHARED] SOURCES file... [USES layer...] [PUBLIC library...] [PRIVATE library...])
#
# Declares the static library tonic_NAME. USES is all that its files may include from other layers, directly or
# through them: tools/check_layers.py holds the sources to it. A SHARED layer hides what it uses.
function(tonic_layer name)
  cmake_parse_arguments(LAYER "SHARED" "" "SOURCES;USES;PUBLIC;PRIVATE" ${ARGN})
  list(TRANSFORM LAYER_USES PREPEND tonic_)
  if(LAYER_SHARED)
    add_library(tonic_${name} SHARED ${LAYER_SOURCES})
    target_link_libraries(tonic_${name} PRIVATE ${LAYER_USES})
    return()
  endif()
  add_library(tonic_${name} STATIC ${LAYER_SOURCES})
  target_include_directories(tonic_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(tonic_${name} PUBLIC ${LAYER_USES} ${LAYER_PUBLIC} PRIVATE ${LAYER_PRIVATE})
endfunction()

# tonic_test(NAME SOURCES file... USES layer...) declares the GoogleTest program NAME_test.
function(tonic_test name)
  cmake_parse_arguments(TEST "" "" "SOURCES;USES" ${ARGN})
  list(TRANSFORM TEST_USES PREPEND tonic_)
  add_executable(${name}_test ${TEST_SOURCES})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${name}_test PRIVATE $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<CONFIG:Release>>:-O1>)
  target_link_libraries(${name}_test PRIVATE ${TEST_USES} GTest::gmock_main)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endfunction()
