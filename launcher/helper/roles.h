#pragma once

#include "launcher/common/orders.h"

// The roles of `ballast-helper`, the small program that the supervisor starts on a job's hosts. Each function runs one
// role, and returns the program's exit status.
namespace ballast::helper {

// Starts one rank, passes on its reports and output, and says how it ended. Being small and a process of its own, it
// still speaks when the rank hangs, is suspended or is killed, so its silence means that the host is gone.
int shepherd(const orders::ForShepherd& orders);

// Ends what earlier launches left on this host, and says what the host offers.
int probe(const orders::ForProbe& orders);

// Writes the ordered files of this host's mirror to the disk, or removes the mirror, if the orders say so. Then reports
// which copies the host holds.
int mirror(const orders::ForMirror& orders);

// Passes the run on to another job if the supervisor or its node dies: Slurm would end the job, or under --no-kill
// leave it idle until its time limit. It also tells the supervisor of signals that Slurm sends to steps alone.
int watchdog(const orders::ForWatchdog& orders);

// Stands in for ssh, so that mpirun can start its daemons on the nodes of any component that are left in a job.
[[noreturn]] void node_shell(const std::string& host, const Words& command, const orders::ForNodeShell& orders);

}  // namespace ballast::helper
