# The wheel's copy of the library. pyproject.toml asks for it.
install(FILES $<TARGET_FILE:tonic_kernels> DESTINATION tonic_ops RENAME libtonic_kernels.so
        COMPONENT python EXCLUDE_FROM_ALL)

# The same package in the layout of Hugging Face's `kernels`.
set(folder ${PROJECT_BINARY_DIR}/hf-kernels)
set(backends cpu)
if(TONIC_CUDA)
  list(APPEND backends cuda)
elseif(TONIC_HIP)
  list(APPEND backends rocm)
endif()
foreach(backend ${backends})
  set(variant ${folder}/build/torch-${backend})
  configure_file(metadata.json ${variant}/metadata.json @ONLY)
  list(APPEND copies
    COMMAND ${CMAKE_COMMAND} -E copy_directory tonic_ops ${variant}
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:tonic_kernels> ${variant}/libtonic_kernels.so)
endforeach()
add_custom_target(hf_kernels ALL ${copies}
  COMMAND ${CMAKE_COMMAND} -E copy build.toml ${folder}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
