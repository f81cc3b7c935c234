#include <csignal>
#include <cstdio>
#include <exception>
#include <new>

#include "commands.h"
#include "core/host.h"

int main(int argc, char** argv) {
  // A write past the file size limit should fail with a message, as on a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    tonic::conserve_address_space();
    return tonic::run_command_line(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("tonic: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tonic: %s\n", error.what());
  }
  return 1;
}
