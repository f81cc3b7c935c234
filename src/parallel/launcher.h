#pragma once

namespace tonic {

// The exit status of a job that has said why it failed. mpirun's own failures give 1.
constexpr int kExplainedStatus = 3;

// Has mpirun start this process's command line `count` times on this machine, and returns the job's exit
// status. Meanwhile SIGHUP, SIGINT and SIGTERM go to the leading rank, and the job dies if this process does.
int launch_ranks(int count);

// Tells that process, if the job has one, that the caller is the leading rank.
void introduce_leader();

}  // namespace tonic
