# cmake -DNM=nm -DOBJECT=kernels.o -DISA=avx2 -P own_symbols.cmake
#
# Fails if the object file offers the linker a function that does not mention its instruction set's namespace.
# Such a copy of an inline function could be chosen for every caller, and crash on an older processor.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECT} OUTPUT_VARIABLE listing
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${listing}")
if(NOT functions)
  message(FATAL_ERROR "${OBJECT} defines no function")
endif()

string(LENGTH ${ISA} length)
list(FILTER functions EXCLUDE REGEX "${length}${ISA}|__clang_call_terminate")
if(functions)
  list(JOIN functions "\n" strays)
  message(FATAL_ERROR "The ${ISA} kernels leave these out of line:\n${strays}")
endif()
