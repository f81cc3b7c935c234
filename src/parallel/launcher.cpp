#include "parallel/launcher.h"

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/error.h"

namespace tonic {
namespace {

constexpr const char* kLauncherVariable = "TONIC_LAUNCHER_PID";

// Ranks on one machine need no network, and explain their own failures. The user's own settings come first.
constexpr const char* kLocalSettings[][2] = {{"OMPI_MCA_orte_execute_quiet", "1"},
                                             {"OMPI_MCA_pml", "ob1"},
                                             {"OMPI_MCA_btl", "^tcp,openib,ofi,uct,usnic"},
                                             {"OMPI_MCA_oob_tcp_if_include", "lo"},
                                             {"NCCL_SOCKET_IFNAME", "lo"}};

std::vector<std::string> mpirun_command(int count) {
  std::vector<std::string> command = {"mpirun",
                                      "--allow-run-as-root",
                                      "--oversubscribe",
                                      "--bind-to",
                                      "none",
                                      "--host",
                                      "localhost",
                                      "-n",
                                      std::to_string(count),
                                      std::filesystem::read_symlink("/proc/self/exe")};
  std::ifstream arguments("/proc/self/cmdline");
  std::string argument;
  std::getline(arguments, argument, '\0');
  while (std::getline(arguments, argument, '\0')) {
    if (argument == ":") {
      command.back() += "=:";  // On its own, a flag's value would begin another command for mpirun.
    } else {
      command.push_back(argument);
    }
  }
  return command;
}

// The user's LD_PRELOAD with loopback_module.cpp added. That list cannot hold a path with a space or a colon,
// so the module goes by a descriptor that this process keeps open.
std::string preloads() {
  const auto path = std::filesystem::canonical("/proc/self/exe").parent_path() / TONIC_LOOPBACK_MODULE;
  const int module = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  require(module >= 0, "cannot open {}: {}", path.lexically_normal().string(), std::strerror(errno));
  const char* others = std::getenv("LD_PRELOAD");
  return fmt::format("{} /proc/{}/fd/{}", others != nullptr ? others : "", getpid(), module);
}

// In a process group of its own, mpirun does not see the terminal's Ctrl-C, on which it would kill the ranks.
[[noreturn]] void become_mpirun(std::vector<std::string> command, const std::string& preloaded) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  for (const auto& [name, value] : kLocalSettings) setenv(name, value, /*replace=*/0);
  setenv(kLauncherVariable, std::to_string(getppid()).c_str(), /*replace=*/1);
  setenv("LD_PRELOAD", preloaded.c_str(), /*replace=*/1);
  std::vector<char*> words(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
  execvp(words.front(), words.data());
  fmt::print(stderr, "tonic: several devices need Open MPI's mpirun (the package openmpi-bin): {}\n",
             std::strerror(errno));
  std::_Exit(kExplainedStatus);
}

volatile std::sig_atomic_t mpirun = 0;
volatile std::sig_atomic_t leader = 0;
volatile std::sig_atomic_t passed_on = 0;

// Signals go round mpirun, which either kills the ranks on them or, in some builds, loses them. Until there
// is a leader, there is also nothing to save.
void pass_signals_on() {
  struct sigaction introduction {};
  introduction.sa_flags = SA_SIGINFO | SA_RESTART;
  introduction.sa_sigaction = [](int, siginfo_t* sent, void*) { leader = sent->si_pid; };
  sigaction(SIGUSR2, &introduction, nullptr);
  for (const int signal : {SIGHUP, SIGINT, SIGTERM, SIGUSR1}) {
    if (signal == SIGHUP && std::signal(SIGHUP, SIG_IGN) == SIG_IGN) continue;  // Under nohup.
    std::signal(signal, [](int received) {
      passed_on = received;
      leader != 0 ? kill(leader, received) : kill(mpirun, SIGTERM);
    });
  }
}

}  // namespace

int launch_ranks(int count) {
  const std::string preloaded = preloads();
  const pid_t child = fork();
  require(child >= 0, "cannot start mpirun: {}", std::strerror(errno));
  if (child == 0) become_mpirun(mpirun_command(count), preloaded);

  mpirun = child;
  pass_signals_on();
  int outcome = 0;
  waitpid(child, &outcome, 0);
  const int status = WIFEXITED(outcome) ? WEXITSTATUS(outcome) : 128 + WTERMSIG(outcome);
  if (status == 0) return 0;
  if (status == kExplainedStatus) return 1;
  if (passed_on != 0) return 128 + passed_on;
  require(status > 128, "mpirun ended with status {}: to hear why, put `mpirun -n {}` before the command",
          status, count);
  fmt::print(stderr, "tonic: the job ended because one of its processes got signal {} ({})\n", status - 128,
             strsignal(status - 128));
  return status;
}

void introduce_leader() {
  if (const char* launcher = std::getenv(kLauncherVariable))
    kill(static_cast<pid_t>(std::strtol(launcher, nullptr, 10)), SIGUSR2);
}

}  // namespace tonic
