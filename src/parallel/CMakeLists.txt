tonic_layer(parallel SOURCES launcher.cpp mpi_communicator.cpp ranks.cpp USES ops PRIVATE ${CMAKE_DL_LIBS})
