#include "train/objective/reward_command.h"

#include <chrono>
#include <csignal>
#include <cstring>
#include <thread>

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "train/objective/built_in_rewards.h"

namespace tonic {
namespace {

struct Pipe {
  Pipe() { require(pipe2(ends, O_CLOEXEC) == 0, "cannot make a pipe: {}", std::strerror(errno)); }
  Pipe(const Pipe&) = delete;
  ~Pipe() {
    close_end(kReading);
    close_end(kWriting);
  }

  void close_end(int end) {
    if (ends[end] >= 0) close(std::exchange(ends[end], -1));
  }

  static constexpr int kReading = 0;
  static constexpr int kWriting = 1;
  int ends[2];
};

// The child leads a process group of its own. So Ctrl-C leaves it to finish the step, and whatever it has
// started can be ended with it.
pid_t spawn_shell(const std::string& command, int input, int output) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);

  const char* words[] = {"sh", "-c", command.c_str(), nullptr};
  pid_t child = 0;
  const int error = posix_spawn(&child, "/bin/sh", &files, &attributes, const_cast<char**>(words), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  require(error == 0, "cannot start the reward command: {}", std::strerror(error));
  return child;
}

class RewardCommand final : public Reward {
 public:
  // The reading end of its input stays open here too, so that writing to a child that has died raises no
  // SIGPIPE.
  RewardCommand(std::string command, double timeout_s)
      : command_(std::move(command)),
        timeout_(timeout_s),
        child_(spawn_shell(command_, input_.ends[Pipe::kReading], output_.ends[Pipe::kWriting])) {
    output_.close_end(Pipe::kWriting);
    fcntl(input_.ends[Pipe::kWriting], F_SETFL, O_NONBLOCK);
  }

  ~RewardCommand() override {
    input_.close_end(Pipe::kWriting);
    await_end();
    kill(-child_, SIGKILL);
    waitpid(child_, nullptr, 0);
  }

  void submit(const Submission& submission) override {
    unsent_ += submission.json() + '\n';
    ++submitted_;
    exchange(0);
  }

  std::vector<double> collect() override {
    constexpr int kPollMilliseconds = 100;
    auto last_answer = std::chrono::steady_clock::now();
    while (trouble_.empty() && answers_.size() < submitted_) {
      const size_t before = answers_.size();
      exchange(kPollMilliseconds);
      const auto now = std::chrono::steady_clock::now();
      if (answers_.size() > before) last_answer = now;
      if (now - last_answer < timeout_) continue;
      trouble_ = fmt::format(
          "gave no answer for {} s. It must flush its output after each line, or if it is only slow, raise "
          "--reward-timeout",
          timeout_.count());
    }
    require(trouble_.empty(), "the reward command `{}` {}", command_, trouble_);
    submitted_ = 0;
    return std::exchange(answers_, {});
  }

 private:
  // Moves whatever bytes either pipe is ready for, after waiting up to so long for one to be.
  void exchange(int milliseconds) {
    pollfd ready[] = {{output_.ends[Pipe::kReading], POLLIN}, {input_.ends[Pipe::kWriting], POLLOUT}};
    if (!trouble_.empty() || poll(ready, unsent_.empty() ? 1 : 2, milliseconds) <= 0) return;
    if (ready[1].revents != 0)
      unsent_.erase(0, std::max<ssize_t>(write(ready[1].fd, unsent_.data(), unsent_.size()), 0));
    if (ready[0].revents == 0) return;
    char bytes[4096];
    const ssize_t count = read(ready[0].fd, bytes, sizeof bytes);
    if (count == 0) trouble_ = describe_end();
    for (ssize_t at = 0; at < count && trouble_.empty(); ++at) take(bytes[at]);
  }

  void take(char byte) {
    constexpr size_t kLongestLine = 400;  // Any double fits, even without an exponent.
    if (byte != '\n') line_ += byte;
    if (byte != '\n' && line_.size() <= kLongestLine) return;
    const std::string line = std::exchange(line_, {});
    const std::optional<double> value = byte == '\n' ? parse_finite(line) : std::nullopt;
    if (!value) {
      trouble_ = fmt::format("answered {:?}, which is not a finite number", line.substr(0, 80));
    } else if (answers_.size() == submitted_) {
      trouble_ = "wrote more lines than it has read";
    } else {
      answers_.push_back(*value);
    }
  }

  // Gives the child a moment to end by itself. It is left unreaped, which keeps its group's id from being
  // reused.
  std::optional<siginfo_t> await_end() const {
    for (int tries = 0; tries < 200; ++tries) {
      siginfo_t end{};
      if (waitid(P_PID, child_, &end, WEXITED | WNOHANG | WNOWAIT) != 0) break;
      if (end.si_pid != 0) return end;
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    return std::nullopt;
  }

  std::string describe_end() const {
    const std::optional<siginfo_t> end = await_end();
    if (!end) return "closed its output";
    return fmt::format("{} {}", end->si_code == CLD_EXITED ? "exited with status" : "was ended by signal",
                       end->si_status);
  }

  std::string command_;
  std::chrono::duration<double> timeout_;
  Pipe input_;
  Pipe output_;
  pid_t child_;

  std::string unsent_;
  std::string line_;
  size_t submitted_ = 0;  // Since the last collect(), as are the answers.
  std::vector<double> answers_;
  std::string trouble_;  // It follows the command's name.
};

}  // namespace

std::unique_ptr<Reward> start_reward_command(const std::string& command, double timeout_s) {
  return std::make_unique<RewardCommand>(command, timeout_s);
}

}  // namespace tonic
