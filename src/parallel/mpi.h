#pragma once

// The little of Open MPI that Tonic uses. It is opened rather than linked, so that the program starts
// without it. Versions 3 to 5 share one binary interface, so the headers of any will do.
//
// No call's result is checked: MPI's own handler ends the job on any error.

#include <dlfcn.h>
#include <mpi.h>

#include "core/error.h"

namespace tonic {

struct Mpi {
  static const Mpi& library() {
    static const Mpi opened;
    return opened;
  }

  void* module = dlopen("libmpi.so.40", RTLD_NOW | RTLD_GLOBAL);  // Its plug-ins need its symbols.

  void* find(const char* symbol) const {
    void* address = module != nullptr ? dlsym(module, symbol) : nullptr;
    if (address == nullptr) fail("several ranks need Open MPI (the package openmpi-bin): {}", dlerror());
    return address;
  }

  // MPI_COMM_WORLD and the like stand for these symbols' addresses, which only a linked program could take.
  MPI_Comm world = static_cast<MPI_Comm>(find("ompi_mpi_comm_world"));
  MPI_Op sum = static_cast<MPI_Op>(find("ompi_mpi_op_sum"));
  MPI_Datatype u8 = static_cast<MPI_Datatype>(find("ompi_mpi_uint8_t"));
  MPI_Datatype u16 = static_cast<MPI_Datatype>(find("ompi_mpi_uint16_t"));
  MPI_Datatype i32 = static_cast<MPI_Datatype>(find("ompi_mpi_int32_t"));
  MPI_Datatype f32 = static_cast<MPI_Datatype>(find("ompi_mpi_float"));
  MPI_Datatype f64 = static_cast<MPI_Datatype>(find("ompi_mpi_double"));

#define TONIC_IMPORT(name) decltype(&MPI_##name) name = reinterpret_cast<decltype(name)>(find("MPI_" #name))
  TONIC_IMPORT(Init_thread);
  TONIC_IMPORT(Finalize);
  TONIC_IMPORT(Abort);
  TONIC_IMPORT(Comm_rank);
  TONIC_IMPORT(Comm_size);
  TONIC_IMPORT(Op_create);
  TONIC_IMPORT(Test);
  TONIC_IMPORT(Request_free);
  TONIC_IMPORT(Isend);
  TONIC_IMPORT(Iprobe);
  TONIC_IMPORT(Recv);
  TONIC_IMPORT(Ibcast);
  TONIC_IMPORT(Iallgather);
  TONIC_IMPORT(Bcast);
  TONIC_IMPORT(Scatterv);
  TONIC_IMPORT(Gatherv);
  TONIC_IMPORT(Allreduce);
  TONIC_IMPORT(Reduce_scatter);
  TONIC_IMPORT(Allgatherv);
  TONIC_IMPORT(Alltoall);
#undef TONIC_IMPORT
};

}  // namespace tonic
