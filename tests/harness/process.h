/* Peer processes. Each is a fresh exec of the test program, since neither the sanitizers nor CUDA
 * survive a fork, and runs whichever of the program's functions the test names.
 *
 * A null process stands for this one. One thread at a time may call into a process. */
#ifndef FAR_HARNESS_PROCESS_H
#define FAR_HARNESS_PROCESS_H

#include "harness/test.h"

#include <sys/types.h>

#define PROCESS_SCRATCH_BYTES (32 * FAR_MIB)

typedef struct process process;

/* `launcher` is null, or a command that runs its arguments, such as {"ip", "netns", "exec", "a",
 * NULL}. At the end of the case the process must exit cleanly, unless it was killed. */
process *process_start(const char *const *launcher);

/* The same in PID, IPC, network and mount namespaces of its own, with no interface but loopback.
 * Skips the case where namespaces are not to be had. */
process *process_start_contained(void);

/* Whether `launcher` can run a command here. */
bool process_can_launch(const char *const *launcher);

/* Runs `function` there, on a copy of `arguments` that is then copied back, and brings back its
 * status and last error. A check that fails there fails the case. Pointers among the arguments
 * mean nothing there, unless they came from there or from process_static. */
far_status process_call(process *target, far_status (*function)(void *), void *arguments,
                        size_t size);

/* Where one of the program's static objects or string literals lies in that process. */
const void *process_static(const process *target, const void *object);

/* Memory for bulk data, shared with that process, where it is process_scratch(NULL). */
void *process_scratch(const process *target);

/* Each returns once it has taken effect on every thread. */
void process_stop(process *target);
void process_resume(process *target);
void process_kill(process *target);

bool process_alive(const process *target);

/* As this process sees it. */
pid_t process_id(const process *target);

/* Has a system call fail with `error` on every thread of that process and its children, for good:
 * in this process that outlasts the case. Skips the case where seccomp is not to be had. */
void process_deny(process *target, long system_call, int error);

/* For test_main. */
bool process_is_peer(int argc, char **argv);
int process_serve(void);

#endif
