#include "harness/process.h"

#include "harness/census.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define PEER_FLAG "--serve-calls"

/* The peer's two descriptors. They are moved there from above SPARE_FROM, so as not to collide. */
enum { CHANNEL = 3, SHARED = 4, SPARE_FROM = 10, MOST_WORDS = 32 };

/* A byte on the channel hands this to the other side. */
struct shared {
    uintptr_t anchor; /* where the peer has `anchor`, and so how far its program is shifted */
    far_status (*function)(void *);
    far_status status;
    char message[FAR_MESSAGE_BYTES];
    _Alignas(64) char arguments[16 * FAR_KIB];
    _Alignas(4096) char scratch[PROCESS_SCRATCH_BYTES];
};

struct process {
    pid_t child; /* the launcher, if that stays; 0 once it is reaped */
    pid_t id;
    int channel;
    bool stopped;
    struct shared *shared;
};

static const char anchor;
static struct shared *served;

static struct shared *map_shared(int descriptor)
{
    struct shared *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    check(shared != MAP_FAILED);
    return shared;
}

/* ---- In the peer --------------------------------------------------------------------------- */

bool process_is_peer(int argc, char **argv)
{
    return argc == 2 && strcmp(argv[1], PEER_FLAG) == 0;
}

int process_serve(void)
{
    check(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
    check(fcntl(CHANNEL, F_SETFD, FD_CLOEXEC) == 0);
    check(setenv("CMOCKA_TEST_ABORT", "1", 1) == 0); /* or its asserts exit without a word */
    served = map_shared(SHARED);
    close(SHARED);
    served->anchor = (uintptr_t)&anchor;

    char byte = 0;
    while (send(CHANNEL, &byte, 1, MSG_NOSIGNAL) == 1 &&
           TEMP_FAILURE_RETRY(recv(CHANNEL, &byte, 1, 0)) == 1) {
        served->status = served->function(served->arguments);
        snprintf(served->message, sizeof served->message, "%s", far_last_error());
    }
    return 0;
}

/* ---- In the test --------------------------------------------------------------------------- */

static int reap(process *target)
{
    int status = 0;
    check(TEMP_FAILURE_RETRY(waitpid(target->child, &status, 0)) == target->child);
    target->child = 0;
    return status;
}

/* The credentials give the peer's id even where a launcher stands between. */
static void await_answer(process *target)
{
    struct pollfd watch = {target->channel, POLLIN, 0};
    check_that(TEMP_FAILURE_RETRY(poll(&watch, 1, (int)(3 * PATIENCE / FAR_MILLISECOND))) == 1,
               "the peer process does not answer");
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct ucred))];
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    if (recvmsg(target->channel, &message, 0) != 1)
        fail_because("the peer process ended with wait status %#x", reap(target));
    struct ucred credentials;
    check(CMSG_FIRSTHDR(&message));
    memcpy(&credentials, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof credentials);
    target->id = credentials.pid;
}

static void finish(void *argument)
{
    process *target = argument;
    if (target->child && test_abandoned())
        process_kill(target);
    if (target->child)
        process_resume(target);
    shutdown(target->channel, SHUT_RDWR); /* a forked child may hold a copy */
    close(target->channel);
    munmap(target->shared, sizeof *target->shared);
    int status = target->child ? reap(target) : 0;
    check_that(status == 0, "the peer process ended with wait status %#x", status);
}

static int spawn(pid_t *child, const char *const *launcher, const char *program, const char *flag,
                 const posix_spawn_file_actions_t *actions)
{
    const char *words[MOST_WORDS + 4] = {0};
    size_t count = 0;
    for (; launcher && launcher[count]; count++) {
        check(count < MOST_WORDS);
        words[count] = launcher[count];
    }
    const char *emulator = getenv("FARCOPY_TEST_EMULATOR"); /* such as qemu-aarch64 */
    if (emulator && flag)
        words[count++] = emulator;
    words[count] = program;
    words[count + 1] = flag;
    return posix_spawnp(child, words[0], actions, NULL, (char *const *)words, environ);
}

bool process_can_launch(const char *const *launcher)
{
    process trial = {0};
    return spawn(&trial.child, launcher, "true", NULL, NULL) == 0 && reap(&trial) == 0;
}

static int move_up(int descriptor)
{
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, SPARE_FROM);
    check(moved >= 0);
    close(descriptor);
    return moved;
}

process *process_start(const char *const *launcher)
{
    char program[PATH_MAX];
    int ends[2];
    check(realpath("/proc/self/exe", program));
    check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    check(setsockopt(ends[0], SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)) == 0);
    int theirs = move_up(ends[1]);
    int memory = move_up(memfd_create("harness", MFD_CLOEXEC));
    check(ftruncate(memory, sizeof(struct shared)) == 0);

    process *target = test_memory(1, sizeof *target);
    target->channel = ends[0];
    target->shared = map_shared(memory);
    test_defer(finish, target);

    posix_spawn_file_actions_t actions;
    check(posix_spawn_file_actions_init(&actions) == 0);
    check(posix_spawn_file_actions_adddup2(&actions, theirs, CHANNEL) == 0);
    check(posix_spawn_file_actions_adddup2(&actions, memory, SHARED) == 0);
    int error = spawn(&target->child, launcher, program, PEER_FLAG, &actions);
    posix_spawn_file_actions_destroy(&actions);
    close(theirs);
    close(memory);
    check_that(error == 0, "cannot start a peer process: %s", strerror(error));
    target->id = target->child;
    await_answer(target);
    return target;
}

process *process_start_contained(void)
{
    const char *const launcher[] = {"unshare",
                                    "--pid",
                                    "--ipc",
                                    "--net",
                                    "--mount-proc",
                                    "--kill-child",
                                    geteuid() ? "--map-root-user" : "--fork",
                                    "sh",
                                    "-c",
                                    "PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec \"$@\"",
                                    "sh",
                                    NULL};
    if (!process_can_launch(launcher))
        skip_because("this user may not make namespaces here");
    return process_start(launcher);
}

static uintptr_t shifted(const process *target, uintptr_t address)
{
    return target && address ? address - (uintptr_t)&anchor + target->shared->anchor : address;
}

const void *process_static(const process *target, const void *object)
{
    return far_pointer(shifted(target, (uintptr_t)object));
}

void *process_scratch(const process *target)
{
    static _Alignas(4096) char own[PROCESS_SCRATCH_BYTES];
    if (target)
        return target->shared->scratch;
    return served ? served->scratch : own;
}

far_status process_call(process *target, far_status (*function)(void *), void *arguments,
                        size_t size)
{
    if (!target)
        return function(arguments);
    check_that(target->child && !target->stopped, "a call into a dead or stopped process");
    struct shared *shared = target->shared;
    check(size <= sizeof shared->arguments);
    uintptr_t address = shifted(target, (uintptr_t)function);
    memcpy(&shared->function, &address, sizeof address);
    if (size)
        memcpy(shared->arguments, arguments, size);
    (void)send(target->channel, "", 1, MSG_NOSIGNAL); /* await_answer reports a dead peer */
    await_answer(target);
    if (size)
        memcpy(arguments, shared->arguments, size);
    return shared->status == FAR_OK ? FAR_OK : far_fail(shared->status, "%s", shared->message);
}

void process_stop(process *target)
{
    check(kill(target->id, SIGSTOP) == 0);
    target->stopped = true;
    check_soon(census_is_stopped(target->id));
}

void process_resume(process *target)
{
    if (target->stopped)
        check(kill(target->id, SIGCONT) == 0);
    target->stopped = false;
}

void process_kill(process *target)
{
    check(target->child);
    kill(target->id, SIGKILL); /* it may have died by itself */
    reap(target);
}

bool process_alive(const process *target)
{
    return !target || target->child;
}

pid_t process_id(const process *target)
{
    return target ? target->id : getpid();
}

struct denial {
    uint32_t system_call;
    uint32_t error;
};

static far_status deny_here(void *argument)
{
    const struct denial *denial = argument;
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, denial->system_call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | denial->error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {FAR_COUNT(steps), steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter) != 0)
        return far_fail_errno(errno, "no seccomp filter can be set here");
    return FAR_OK;
}

void process_deny(process *target, long system_call, int error)
{
    struct denial denial = {(uint32_t)system_call, (uint32_t)error};
    if (process_call(target, deny_here, &denial, sizeof denial) != FAR_OK)
        skip_because("%s", far_last_error());
}
