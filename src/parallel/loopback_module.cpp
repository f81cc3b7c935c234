// Preloaded into the mpirun that starts ranks on this machine. Open MPI listens for its own unauthenticated
// orders on every interface, whatever its settings say, so this turns that address into the loopback one.

#include <cstdlib>

#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved.
extern "C" int bind(int socket, const sockaddr* address, socklen_t length) noexcept {
  const auto bind_to = [&](const void* to) {
    return static_cast<int>(syscall(SYS_bind, socket, to, length));
  };

  // The ranks inherit the module, and a server among them listens where it was told to.
  if (std::getenv("OMPI_COMM_WORLD_RANK") != nullptr) return bind_to(address);

  if (address->sa_family == AF_INET && length == sizeof(sockaddr_in)) {
    sockaddr_in local = *reinterpret_cast<const sockaddr_in*>(address);
    if (local.sin_addr.s_addr == INADDR_ANY) local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return bind_to(&local);
  }
  if (address->sa_family == AF_INET6 && length == sizeof(sockaddr_in6)) {
    sockaddr_in6 local = *reinterpret_cast<const sockaddr_in6*>(address);
    if (IN6_IS_ADDR_UNSPECIFIED(&local.sin6_addr)) local.sin6_addr = in6addr_loopback;
    return bind_to(&local);
  }
  return bind_to(address);
}
