# The wheel's copy of the library. pyproject.toml asks for it.
install(FILES $<TARGET_FILE:tonic_kernels> DESTINATION tonic_ops RENAME libtonic_kernels.so
        COMPONENT python EXCLUDE_FROM_ALL)

# The same package in the layout of Hugging Face's `kernels`.
set(folder ${PROJECT_BINARY_DIR}/hf-kernels)
set(variant ${folder}/build/torch-cpu)
add_custom_target(hf_kernels ALL
  COMMAND ${CMAKE_COMMAND} -E copy_directory tonic_ops ${variant}
  COMMAND ${CMAKE_COMMAND} -E copy metadata.json ${variant}
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:tonic_kernels> ${variant}/libtonic_kernels.so
  COMMAND ${CMAKE_COMMAND} -E copy build.toml ${folder}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
