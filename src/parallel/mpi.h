#pragma once

// The little of Open MPI that Tonic uses. It is opened rather than linked, so that the program builds and
// starts without it. Versions 3 to 5 share this binary interface, in which every handle is a pointer.
//
// No call's result is checked: MPI's own handler ends the job on any error.

#include <dlfcn.h>

#include "core/error.h"

namespace tonic {

struct Mpi {
  using Handle = void*;
  using Reduction = void(void* addend, void* sum, int* count, Handle* type);
  static constexpr int kThreadSerialized = 2;

  static const Mpi& library() {
    static const Mpi opened;
    return opened;
  }

  static void* in_place() { return reinterpret_cast<void*>(1); }  // NOLINT(performance-no-int-to-ptr)

  void* module = dlopen("libmpi.so.40", RTLD_NOW | RTLD_GLOBAL);  // Its plug-ins need its symbols.

  void* find(const char* symbol) const {
    void* address = module != nullptr ? dlsym(module, symbol) : nullptr;
    if (address == nullptr) fail("several ranks need Open MPI (the package openmpi-bin): {}", dlerror());
    return address;
  }

  Handle world = find("ompi_mpi_comm_world");
  Handle sum = find("ompi_mpi_op_sum");
  Handle u8 = find("ompi_mpi_uint8_t");
  Handle u16 = find("ompi_mpi_uint16_t");
  Handle i32 = find("ompi_mpi_int32_t");
  Handle f32 = find("ompi_mpi_float");
  Handle f64 = find("ompi_mpi_double");

#define TONIC_IMPORT(name, ...) \
  int (*name)(__VA_ARGS__) = reinterpret_cast<decltype(name)>(find("MPI_" #name))
  TONIC_IMPORT(Init_thread, int*, char***, int, int*);
  TONIC_IMPORT(Finalize, void);
  TONIC_IMPORT(Abort, Handle, int);
  TONIC_IMPORT(Comm_rank, Handle, int*);
  TONIC_IMPORT(Comm_size, Handle, int*);
  TONIC_IMPORT(Op_create, Reduction*, int, Handle*);
  TONIC_IMPORT(Test, Handle*, int*, void*);
  TONIC_IMPORT(Ibcast, void*, int, Handle, int, Handle, Handle*);
  TONIC_IMPORT(Iallgather, const void*, int, Handle, void*, int, Handle, Handle, Handle*);
  TONIC_IMPORT(Bcast, void*, int, Handle, int, Handle);
  TONIC_IMPORT(Scatterv, const void*, const int*, const int*, Handle, void*, int, Handle, int, Handle);
  TONIC_IMPORT(Gatherv, const void*, int, Handle, void*, const int*, const int*, Handle, int, Handle);
  TONIC_IMPORT(Allreduce, const void*, void*, int, Handle, Handle, Handle);
  TONIC_IMPORT(Reduce_scatter, const void*, void*, const int*, Handle, Handle, Handle);
  TONIC_IMPORT(Allgatherv, const void*, int, Handle, void*, const int*, const int*, Handle, Handle);
  TONIC_IMPORT(Alltoall, const void*, int, Handle, void*, int, Handle, Handle);
#undef TONIC_IMPORT
};

}  // namespace tonic
