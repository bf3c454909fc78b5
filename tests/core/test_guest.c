/* What the library does to the process that it lives in. */
#include "fixture.h"

#include "harness/census.h"

#include <farcopy/file.h>
#include <fcntl.h>

#include <arpa/inet.h>
#include <glob.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Connects a new agent with `owner`, and moves bytes both ways. */
static node *visit(buffer *owned, const char *options)
{
    buffer *local = buffer_create(node_start(NULL, "visitor", options), &host_medium, FAR_MIB);
    buffer_open(local, 0);
    far_peer *peer = node_meet(local->owner, owned->owner);
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        plan *moves = plan_create(operation, local, peer, owned, 500);
        plan_scatter(moves, 1, 20000);
        plan_verify(moves, &(far_transfer_options){.notification = ""});
    }
    return local->owner;
}

static buffer *buffer_elsewhere(void)
{
    buffer *owned =
        buffer_create(node_start(process_start(NULL), "owner", NULL), &mapped_medium, FAR_MIB);
    buffer_open(owned, 0);
    return owned;
}

static void signal_handlers_and_the_mask_stay_as_they_were(void)
{
    struct sigaction before[NSIG] = {0};
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &before[number]);
    visit(buffer_elsewhere(), NULL);
    sigset_t mask;
    check(pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0 && sigisemptyset(&mask));
    for (int number = 1; number < NSIG; number++) {
        struct sigaction after = {0};
        sigaction(number, NULL, &after);
        check(after.sa_handler == before[number].sa_handler);
    }
}

/* A program that blocks a signal to take it with sigwait must not lose it to our threads. */
static void its_threads_take_no_signals(void)
{
    if (TEST_TSAN)
        skip_because("ThreadSanitizer has a thread of its own");
    visit(buffer_elsewhere(), NULL);
    sigset_t signals;
    check(sigemptyset(&signals) == 0 && sigaddset(&signals, SIGTERM) == 0);
    check(pthread_sigmask(SIG_BLOCK, &signals, NULL) == 0 && kill(getpid(), SIGTERM) == 0);
    test_sleep(10 * FAR_MILLISECOND);
    check(sigtimedwait(&signals, NULL, &(struct timespec){0}) == SIGTERM);
    check(pthread_sigmask(SIG_UNBLOCK, &signals, NULL) == 0);
}

static void ignore(int number)
{
    (void)number;
}

static void stop_ticking(void *timer)
{
    check(timer_delete(*(timer_t *)timer) == 0);
    check(signal(SIGUSR1, SIG_IGN) != SIG_ERR);
}

/* As under a profiler, whose handler does not restart system calls. */
static void calls_survive_a_stream_of_signals(void)
{
    buffer *owned = buffer_elsewhere();
    timer_t *timer = test_memory(1, sizeof *timer);
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    struct timespec period = far_timespec(200 * FAR_MICROSECOND);
    check(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL) == 0);
    check(timer_create(CLOCK_MONOTONIC, &event, timer) == 0);
    test_defer(stop_ticking, timer);
    check(timer_settime(*timer, 0, &(struct itimerspec){period, period}, NULL) == 0);
    for (int round = 0; round < 5; round++) {
        node *visitor = visit(owned, NULL);
        note got;
        uint64_t began = far_now();
        check_status(node_receive(visitor, 5 * FAR_MILLISECOND, &got), FAR_PENDING);
        check(far_now() - began >= 5 * FAR_MILLISECOND);
        node_destroy(visitor);
    }
}

static void its_descriptors_close_on_exec(void)
{
    enum { MOST = 256 };
    buffer *owned = buffer_elsewhere();
    bool inherited[MOST];
    for (int descriptor = 0; descriptor < MOST; descriptor++)
        inherited[descriptor] = fcntl(descriptor, F_GETFD) == 0;
    node *visitor = visit(owned, NULL);
    buffer_open(buffer_create(visitor, &mapped_medium, 4096), 0);
    check_ok(node_notify(owned->owner, node_meet(owned->owner, visitor), "", 0));
    for (int descriptor = 0; descriptor < MOST; descriptor++)
        check_that(inherited[descriptor] || fcntl(descriptor, F_GETFD) != 0,
                   "descriptor %d would be inherited", descriptor);
}

static far_status close_the_log_and_watch_stdout(void *path)
{
    int ends[2];
    int output = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    check(output >= 0 && dup2(output, STDOUT_FILENO) >= 0);
    check(pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    return FAR_OK;
}

static void logging_to_a_closed_pipe_is_harmless_and_stdout_stays_empty(void)
{
    process *home = process_start(NULL);
    char *path = test_text("%s/stdout", test_directory());
    check_ok(process_call(home, close_the_log_and_watch_stdout, path, strlen(path) + 1));
    node *owner = node_start(home, "owner", "log=trace notification_memory=1k");
    buffer *owned = buffer_create(owner, &host_medium, FAR_MIB);
    buffer_open(owned, 0);
    visit(owned, NULL);
    check_status(node_notify(owner, NULL, test_memory(2000, 1), 2000), FAR_ERR_LIMIT); /* warns */
    node_destroy(owner);
    struct stat output;
    check(stat(path, &output) == 0 && output.st_size == 0);
}

static void the_log_obeys_its_level_and_its_handler(void)
{
    test_log_capture();
    static const char *const levels[] = {"log=error notification_memory=1k",
                                         "log=warn notification_memory=1k"};
    for (unsigned i = 0; i < FAR_COUNT(levels); i++) {
        check_status(
            node_notify(node_start(NULL, "a", levels[i]), NULL, test_memory(2000, 1), 2000),
            FAR_ERR_LIMIT);
        check(test_log_count("no room for a notification") == i);
    }
}

static void a_forked_child_makes_an_agent_and_reaches_its_parent(void)
{
    if (TEST_TSAN)
        skip_because("ThreadSanitizer cannot start threads in a forked child");
    buffer *owned = fixture_buffer("parent", FAR_MIB);
    buffer *shared = buffer_create(owned->owner, &mapped_medium, FAR_MIB);
    buffer_open(shared, 0);
    visit(owned, NULL);
    blob address = node_metadata(owned->owner, NULL, 0);
    test_sleep(50 * FAR_MILLISECOND); /* the sanitizers' own locks are not safe across a fork */

    pid_t child = test_fork();
    if (child == 0) {
        buffer *local = fixture_buffer("child", FAR_MIB);
        far_peer *parent = node_load(local->owner, address);
        buffer *const sides[] = {owned, shared};
        for (size_t i = 0; i < FAR_COUNT(sides); i++) {
            plan *moves = plan_create(FAR_READ, local, parent, sides[i], 100);
            plan_scatter(moves, 1, 20000);
            plan_verify(moves, &(far_transfer_options){.notification = ""});
        }
        node_destroy(local->owner);
        check_ok(far_memory_free(far_pointer(shared->place.address)));
        _exit(0);
    }
    test_join(child);
    check(node_describe(owned->owner).notifications_received == 4);
    buffer_check(shared);
    visit(shared, NULL);
}

static bool other_threads_keep_to(int cpu)
{
    glob_t tasks;
    check(glob("/proc/self/task/*", 0, NULL, &tasks) == 0 && tasks.gl_pathc > 1);
    bool kept = true;
    for (size_t i = 0; i < tasks.gl_pathc; i++) {
        pid_t id = (pid_t)strtol(strrchr(tasks.gl_pathv[i], '/') + 1, NULL, 10);
        cpu_set_t cpus;
        kept &= id == getpid() || (sched_getaffinity(id, sizeof cpus, &cpus) == 0 &&
                                   CPU_COUNT(&cpus) == 1 && CPU_ISSET((size_t)cpu, &cpus));
    }
    globfree(&tasks);
    return kept;
}

static void threads_keep_to_the_affinity(void)
{
    if (TEST_TSAN)
        skip_because("ThreadSanitizer has a thread of its own");
    int cpu = sched_getcpu();
    visit(buffer_elsewhere(), test_text("affinity=%d threads=3", cpu));
    /* An earlier case's thread is listed for a while after it has been joined, and the log's writer
     * belongs to the process and ends by itself. */
    check_soon(other_threads_keep_to(cpu));
}

static void threads_do_not_crowd_the_one_core_of_their_caller(void)
{
    cpu_set_t before;
    cpu_set_t one = {0};
    check(sched_getaffinity(0, sizeof before, &before) == 0);
    if (CPU_COUNT(&before) < 2 || TEST_TSAN)
        skip_because("this takes two processors, and no thread of ThreadSanitizer's");
    CPU_SET((size_t)sched_getcpu(), &one);
    check(sched_setaffinity(0, sizeof one, &one) == 0);
    node *bound = node_start(NULL, "bound", NULL);
    cpu_set_t after;
    check(sched_getaffinity(0, sizeof after, &after) == 0);
    check(sched_setaffinity(0, sizeof before, &before) == 0);
    check(CPU_EQUAL(&after, &one) && node_describe(bound).options->threads > 1);

    glob_t tasks;
    check(glob("/proc/self/task/*", 0, NULL, &tasks) == 0 && tasks.gl_pathc > 1);
    for (size_t i = 0; i < tasks.gl_pathc; i++) {
        pid_t id = (pid_t)strtol(strrchr(tasks.gl_pathv[i], '/') + 1, NULL, 10);
        cpu_set_t cpus;
        check(sched_getaffinity(id, sizeof cpus, &cpus) != 0 || CPU_COUNT(&cpus) > 1);
    }
    globfree(&tasks);
}

static void info_has_a_line_for_each_agent_and_each_path_to_a_peer(void)
{
    static const char *const paths[] = {"mapped", "cma", "ring", "tcp"};
    test_log_capture();
    node *user = node_start(NULL, "user", "log=info threads=3");
    buffer *local = buffer_create(user, &host_medium, FAR_MIB);
    buffer *remote = buffer_create(node_start(NULL, "owner", NULL), &mapped_medium, FAR_MIB);
    buffer_open(local, 0);
    buffer_open(remote, 0);
    check(test_log_count(test_text("'user' runs farcopy %s with copy threads: 3", far_version())) ==
          1);
    check(test_log_count(test_text("tcp (port %u on lo)", node_port(user))) == 1);

    plan *moves = plan_create(FAR_READ, local, node_meet(user, remote->owner), remote, 1);
    plan_add(moves, 0, 0, 100);
    for (size_t i = 0; i < FAR_COUNT(paths); i++) {
        far_transfer_options options = {.paths = paths[i]};
        plan_verify(moves, &options);
        outcome ended = plan_verify(moves, &options);
        check(test_log_count(
                  test_text("'user' reaches 'owner' on %s: %s", paths[i], ended.reason)) == 1);
    }
    node_start(NULL, "quiet", "log=warn");
}

static bool listens(uint16_t port)
{
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    bool connected = connect(probe, (struct sockaddr *)&address, sizeof address) == 0;
    close(probe);
    return connected;
}

static void the_port_is_held_but_closed_until_there_is_metadata(void)
{
    node *spiller = node_start(NULL, "spiller", NULL);
    uint16_t port = node_port(spiller);
    char bytes[4096] = "";
    far_region *memory;
    far_region *file;
    far_region_info info = FAR_INIT(info);
    far_file_options creating = {.size = sizeof creating, .flags = FAR_FILE_CREATE};
    check_ok(far_region_register(spiller->agent, bytes, sizeof bytes, NULL, &memory));
    check_ok(
        far_file_open(spiller->agent, test_text("%s/spill", test_directory()), &creating, &file));
    check_ok(far_region_describe(file, &info));
    far_transfer *transfer;
    far_transfer_options options = {.size = sizeof options, .remote_kind = FAR_KIND_FILE};
    check_ok(far_transfer_create(spiller->agent, FAR_WRITE,
                                 &(far_block){(uintptr_t)bytes, sizeof bytes, 0}, NULL,
                                 &(far_block){0, sizeof bytes, info.file}, 1, &options, &transfer));
    check_ok(far_transfer_post(transfer));
    check_ok(far_transfer_wait(transfer, PATIENCE));
    check_ok(far_transfer_release(transfer));
    check_ok(far_region_deregister(memory));
    check(port && !listens(port));

    far_agent *rival;
    far_agent_options wish = {.size = sizeof wish, .ports = test_text("%u", port)};
    check_status(far_agent_create(NULL, &wish, &rival), FAR_ERR_BUSY);
    node_metadata(spiller, NULL, 0);
    check(listens(port));
}

static void an_idle_agent_never_wakes(void)
{
    if (TEST_TSAN)
        skip_because("ThreadSanitizer has a thread of its own");
    buffer *owned = buffer_elsewhere();
    node *visitor = visit(owned, NULL);
    check_ok(node_notify(owned->owner, node_meet(owned->owner, visitor), "", 0));
    pid_t id = process_id(owned->owner->home);
    uint64_t until = far_now() + PATIENCE;
    for (uint64_t before = 0; before != census_sleeps(id);) {
        check(far_now() < until);
        before = census_sleeps(id);
        test_sleep(500 * FAR_MILLISECOND);
    }
}

/* Any system call but the last ends this child with SIGSYS. */
static void making_a_transfer_needs_no_system_call(void)
{
    if (TEST_SANITIZED)
        skip_because("the sanitizers make system calls of their own");
    pid_t child = test_fork();
    if (child != 0) {
        test_join(child);
        return;
    }
    enum { COUNT = 100000 };
    buffer *memory = fixture_buffer("alone", COUNT);
    far_list *list = fixture_list(memory->owner, NULL, memory, 0, 1, COUNT);
    const uint32_t *order = test_permutation(COUNT);
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {FAR_COUNT(steps), steps};
    for (int round = 0; round < 100; round++) {
        far_transfer *transfer;
        if (round == 1)
            check(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
                  prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
        check_ok(far_transfer_make(FAR_READ, list, order, list, order, COUNT, NULL, &transfer));
        check_ok(far_transfer_release(transfer));
    }
    _exit(0);
}

static far_agent *lasting;

static void make_metadata(void)
{
    void *metadata;
    size_t length;
    check_ok(far_agent_metadata(lasting, NULL, 0, &metadata, &length));
    far_free(metadata);
}

static void make_metadata_and_destroy(void)
{
    make_metadata();
    check_ok(far_agent_destroy(lasting));
}

static far_status leave_work_for_the_exit(void *unused)
{
    (void)unused;
    check(atexit(make_metadata_and_destroy) == 0);
    check_ok(far_agent_create("lasting", NULL, &lasting));
    make_metadata();
    return FAR_OK;
}

/* An agent's threads run until the process is gone, and use OpenSSL as making metadata does. This
 * handler runs after any that OpenSSL registers at its first use. */
static void an_agent_works_while_its_process_exits(void)
{
    check_ok(process_call(process_start(NULL), leave_work_for_the_exit, NULL, 0));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(signal_handlers_and_the_mask_stay_as_they_were),
        TEST(its_threads_take_no_signals),
        TEST(calls_survive_a_stream_of_signals),
        TEST(its_descriptors_close_on_exec),
        TEST(logging_to_a_closed_pipe_is_harmless_and_stdout_stays_empty),
        TEST(the_log_obeys_its_level_and_its_handler),
        TEST(a_forked_child_makes_an_agent_and_reaches_its_parent),
        TEST(an_agent_works_while_its_process_exits),
        TEST(threads_keep_to_the_affinity),
        TEST(threads_do_not_crowd_the_one_core_of_their_caller),
        TEST(info_has_a_line_for_each_agent_and_each_path_to_a_peer),
        TEST(the_port_is_held_but_closed_until_there_is_metadata),
        TEST(an_idle_agent_never_wakes),
        TEST(making_a_transfer_needs_no_system_call),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
