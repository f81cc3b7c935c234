# Only its headers: mpi.h loads the library when it is first needed.
find_package(PkgConfig REQUIRED)
pkg_check_modules(OPEN_MPI REQUIRED IMPORTED_TARGET GLOBAL ompi-c)

tonic_layer(parallel SOURCES launcher.cpp mpi_communicator.cpp ranks.cpp watchdog.cpp USES ops PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(tonic_parallel SYSTEM PRIVATE ${OPEN_MPI_INCLUDE_DIRS})
target_compile_definitions(tonic_parallel PRIVATE OMPI_SKIP_MPICXX TONIC_LOOPBACK_MODULE="../lib/tonic/loopback.so")

add_library(tonic_loopback MODULE loopback_module.cpp)
set_target_properties(tonic_loopback PROPERTIES
  PREFIX "" OUTPUT_NAME loopback LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tonic)
add_dependencies(tonic_parallel tonic_loopback)
install(TARGETS tonic_loopback LIBRARY DESTINATION lib/tonic)
