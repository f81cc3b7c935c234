tonic_test(cpu SOURCES cpu_test.cpp USES backend)

# Sanitizers change what is inlined, and their builds are not shipped.
foreach(isa avx2 avx512 avx512_bf16)
  if(TARGET tonic_cpu_${isa} AND NOT TONIC_SANITIZE)
    add_test(NAME CpuBuild.DefinesOnlyItsOwnSymbols/${isa}
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DOBJECT=$<TARGET_OBJECTS:tonic_cpu_${isa}> -DISA=${isa}
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/own_symbols.cmake)
  endif()
endforeach()
