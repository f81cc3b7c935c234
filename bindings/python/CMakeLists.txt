add_library(tonic_lm SHARED abi/tonic_lm.cpp)
target_link_libraries(tonic_lm PRIVATE tonic_runtime)
target_link_options(tonic_lm PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/api/exports.map)
set_target_properties(tonic_lm PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
                                          INSTALL_RPATH $ORIGIN/tonic BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)

# The wheel holds the installed tree, and these beside it. pyproject.toml asks for them.
install(TARGETS tonic_lm LIBRARY DESTINATION lib COMPONENT tonic_lm EXCLUDE_FROM_ALL)
install(FILES abi/tonic_lm.h DESTINATION include COMPONENT tonic_lm EXCLUDE_FROM_ALL)

# The same layout in the build folder, for PYTHONPATH=build/python.
set(package ${PROJECT_BINARY_DIR}/python/tonic_lm)
add_custom_target(python_package ALL
  COMMAND ${CMAKE_COMMAND} -E copy_directory ${CMAKE_CURRENT_SOURCE_DIR}/tonic_lm ${package}
  COMMAND ${CMAKE_COMMAND} -E create_symlink ../../bin ${package}/bin
  COMMAND ${CMAKE_COMMAND} -E create_symlink ../../lib ${package}/lib)
add_dependencies(python_package tonic tonic_lm)
