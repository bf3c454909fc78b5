/* Which host path a transfer takes, given its memory, its blocks and what the system allows. */
#include "harness/plan.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define BYTES (4 * FAR_MIB)
#define SMALL UINT64_C(256)
#define LARGE (256 * FAR_KIB)

/* Both agents are in peer processes, which are siblings, as a server's workers are. */
struct ends {
    buffer *local;
    buffer *remote;
    far_peer *peer;
};

static buffer *open_buffer(process *home, const char *name, const medium *kind, const char *options)
{
    buffer *memory = buffer_create(
        node_start(home, name, test_text("allow_ptrace=on log=error %s", options)), kind, BYTES);
    buffer_open(memory, 0);
    return memory;
}

static struct ends join(buffer *local, buffer *remote)
{
    return (struct ends){local, remote, node_meet(local->owner, remote->owner)};
}

static struct ends open_ends(const medium *local, const medium *remote, const char *options)
{
    buffer *ours = open_buffer(process_start(NULL), "initiator", local, options);
    return join(ours, open_buffer(process_start(NULL), "owner", remote, options));
}

static plan *plan_of(const struct ends *ends, far_operation operation, uint64_t block)
{
    plan *moves = plan_create(operation, ends->local, ends->peer, ends->remote, 2000);
    plan_scatter(moves, block, block);
    return moves;
}

#define check_path(...) check_path_at(__LINE__, __VA_ARGS__)

/* If `denial` is given, the path must be a fallback whose reason contains those words. */
static void check_path_at(int line, const struct ends *ends, far_operation operation,
                          uint64_t block, const char *path, const char *denial)
{
    outcome ended = plan_verify(plan_of(ends, operation, block), NULL);
    if (strcmp(ended.path, path) != 0 || ended.fallback != (denial != NULL) ||
        (denial && !strstr(ended.reason, denial)))
        test_fail_at(__FILE__, line, "it took %s%s: %s", ended.path,
                     ended.fallback ? ", as a fallback" : "", ended.reason);
}

static void skip_without_cma(const struct ends *ends)
{
    outcome ended = plan_verify(plan_of(ends, FAR_READ, LARGE), NULL);
    if (ended.fallback)
        skip_because("%s", ended.reason);
}

static void ordinary_memory_goes_by_block_size(void)
{
    struct ends ends = open_ends(&host_medium, &host_medium, "");
    skip_without_cma(&ends);
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        check_path(&ends, operation, SMALL, "ring", NULL);
        check_path(&ends, operation, LARGE, "cma", NULL);
    }
}

static void the_threshold_is_an_option(void)
{
    struct ends low = open_ends(&host_medium, &host_medium, "cma_threshold=256");
    skip_without_cma(&low);
    check_path(&low, FAR_READ, SMALL, "cma", NULL);
    struct ends high = open_ends(&host_medium, &host_medium, "cma_threshold=1G");
    check_path(&high, FAR_WRITE, LARGE, "ring", NULL);
}

static void a_source_from_the_allocator_is_mapped(void)
{
    struct ends reading = open_ends(&host_medium, &mapped_medium, "");
    struct ends writing = join(reading.remote, reading.local);
    check_path(&reading, FAR_READ, SMALL, "mapped", NULL);
    check_path(&reading, FAR_READ, LARGE, "mapped", NULL);
    check_path(&writing, FAR_WRITE, SMALL, "mapped", NULL);
    check_path(&writing, FAR_WRITE, LARGE, "mapped", NULL);
}

static void a_transfer_may_narrow_the_paths(void)
{
    struct ends ends = open_ends(&mapped_medium, &mapped_medium, "paths=mapped,ring");
    plan *moves = plan_of(&ends, FAR_READ, LARGE);
    outcome ended = plan_verify(moves, &(far_transfer_options){.paths = "ring"});
    check(strcmp(ended.path, "ring") == 0 && !ended.fallback);
    check_status(plan_run(moves, &(far_transfer_options){.paths = "cma"}).status, FAR_ERR_NO_PATH);

    ends = open_ends(&host_medium, &host_medium, "paths=mapped");
    ended = plan_run(plan_of(&ends, FAR_WRITE, LARGE), NULL);
    check_that(ended.status == FAR_ERR_NO_PATH && strstr(ended.message, "allocator"), "%s",
               ended.message);
    check_ok(node_notify(ends.local->owner, ends.peer, "", 0));
}

static void the_smallest_ring_carries_any_block(void)
{
    struct ends ends =
        open_ends(&host_medium, &host_medium, "paths=ring staging_memory=2M spin=off");
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        check_path(&ends, operation, 3 * FAR_MIB, "ring", NULL);
        check_path(&ends, operation, 1, "ring", NULL);
    }
    check_ok(node_notify(ends.local->owner, ends.peer, ends.local->model, FAR_MIB));
}

/* ---- seccomp ---- */

/* The destination pulls, so a filter in one process denies one direction. */
static void deny_one_side(bool initiator, bool connected, int error)
{
    struct ends ends = open_ends(&host_medium, &host_medium, "");
    struct ends trial = join(ends.remote, ends.local);
    skip_without_cma(connected ? &ends : &trial);
    process_deny((initiator ? ends.local : ends.remote)->owner->home, SYS_process_vm_readv, error);
    far_operation denied = initiator ? FAR_READ : FAR_WRITE;
    for (int round = 0; round < 2; round++) {
        check_path(&ends, denied, LARGE, "ring", "process_vm_readv");
        check_path(&ends, initiator ? FAR_WRITE : FAR_READ, LARGE, "cma", NULL);
    }
    check_path(&ends, denied, SMALL, "ring", NULL);
}

static void each_direction_falls_back_on_its_own(void)
{
    deny_one_side(true, false, EPERM);
    deny_one_side(false, false, ENOSYS);
}

static void a_denial_after_connecting_falls_back_too(void)
{
    deny_one_side(true, true, ENOSYS);
    deny_one_side(false, true, EPERM);
}

static void a_denial_in_mid_transfer_loses_nothing(void)
{
    for (unsigned round = 0; round < test_rounds(6); round++) {
        struct ends ends = open_ends(&host_medium, &host_medium, "");
        skip_without_cma(&ends);
        plan *moves = plan_of(&ends, round % 2 ? FAR_READ : FAR_WRITE, 32 * FAR_KIB);
        job *moving = job_start(moves, &(far_transfer_options){.notification = ""});
        process_deny(plan_destination(moves)->owner->home, SYS_process_vm_readv, EPERM);
        check_ok(job_wait(moving, PATIENCE));
        plan_apply(moves);
        buffer_check(plan_destination(moves));
        check(node_describe(ends.remote->owner).notifications_received == 1);
    }
}

/* A dying process's first thread can exit before the thread that holds its robust mutex. A seccomp
 * filter stands in for that moment. Returns false if the death came later than the library waits
 * for it. */
static bool die_slowly(bool connected)
{
    struct ends ends = open_ends(&host_medium, &host_medium, "paths=cma,ring");
    struct ends trial = join(ends.remote, ends.local);
    skip_without_cma(connected ? &ends : &trial);
    process_deny(ends.local->owner->home, SYS_process_vm_readv, ESRCH);
    job *moving = job_create(plan_of(&ends, FAR_READ, LARGE), NULL);
    uint64_t began = far_now();
    check_ok(job_post(moving));
    test_sleep(100 * FAR_MILLISECOND);
    process_kill(ends.remote->owner->home);
    if (far_now() - began > 400 * FAR_MILLISECOND)
        return false;
    check_status(job_wait(moving, PATIENCE), FAR_ERR_PEER_LOST);
    check(!job_outcome(moving).fallback);
    return true;
}

static void a_dying_process_is_not_taken_for_a_denial(void)
{
    check_soon(die_slowly(true));
    check_soon(die_slowly(false));
}

static void a_forbidden_fallback_fails_and_moves_nothing(void)
{
    struct ends ends = open_ends(&host_medium, &host_medium, "");
    process_deny(ends.local->owner->home, SYS_process_vm_readv, EPERM);
    static const far_transfer_options strict[] = {{.flags = FAR_TRANSFER_NO_FALLBACK},
                                                  {.paths = "cma"}};
    for (size_t i = 0; i < FAR_COUNT(strict); i++) {
        outcome ended = plan_run(plan_of(&ends, FAR_READ, LARGE), &strict[i]);
        check_that(ended.status == FAR_ERR_NO_PATH && strstr(ended.message, "process_vm_readv"),
                   "%s", ended.message);
        buffer_check(ends.local);
    }
    plan_verify(plan_of(&ends, FAR_READ, SMALL), &strict[0]);
}

/* ---- Containers ---- */

/* Hides the test's runtime directory, and shows it under another name. */
static far_status move_directory(void *name)
{
    const char *shared = test_text("%s/run", test_directory());
    check(mkdir(shared, 0700) == 0 || errno == EEXIST);
    check(mkdir(name, 0700) == 0 && mount(shared, name, NULL, MS_BIND, NULL) == 0);
    check(mount("none", shared, "tmpfs", 0, NULL) == 0);
    return FAR_OK;
}

static buffer *open_contained(const char *name, const medium *kind)
{
    static unsigned count;
    process *home = process_start_contained();
    char *folder = test_text("%s/mount%u", test_directory(), count++);
    check_ok(process_call(home, move_directory, folder, strlen(folder) + 1));
    return open_buffer(home, name, kind, test_text("runtime_dir=%s", folder));
}

/* Each agent's process has id 1, so a path that trusted that id would read its own memory. */
static void two_containers_that_share_one_directory_meet(void)
{
    buffer *one = open_contained("one", &host_medium);
    buffer *other = open_contained("other", &host_medium);
    buffer *mapped = buffer_create(other->owner, &mapped_medium, BYTES);
    buffer_open(mapped, 0);
    struct ends plain = join(one, other);
    struct ends reading = join(one, mapped);
    struct ends writing = join(mapped, one);
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        check_path(&plain, operation, LARGE, "ring", "PID namespace");
        check_path(&plain, operation, SMALL, "ring", NULL);
    }
    check_path(&reading, FAR_READ, LARGE, "mapped", NULL);
    check_path(&writing, FAR_WRITE, LARGE, "mapped", NULL);

    process_kill(other->owner->home);
    job *moving = job_start(plan_of(&reading, FAR_READ, LARGE), NULL);
    check_status(job_wait(moving, FAR_SECOND), FAR_ERR_PEER_LOST);
}

static void containers_that_share_nothing_are_told_so(void)
{
    const char *options = "paths=mapped,cma,ring";
    buffer *inside = open_buffer(process_start_contained(), "inside", &host_medium, options);
    process *home = process_start_contained();
    char *folder = test_text("%s/hidden", test_directory());
    check_ok(process_call(home, move_directory, folder, strlen(folder) + 1));
    struct ends ends = join(open_buffer(home, "apart", &host_medium, options), inside);
    outcome ended = plan_run(plan_of(&ends, FAR_READ, SMALL), NULL);
    check_that(ended.status != FAR_OK && strstr(ended.message, "FARCOPY_RUNTIME_DIR"), "%s",
               ended.message);
}

/* ---- Memory that goes while it is registered ---- */

static far_status protect(void *argument)
{
    const store *place = argument;
    check(mprotect(far_pointer(place->address + BYTES / 2), BYTES / 4, PROT_NONE) == 0);
    return FAR_OK;
}

/* Protecting registered memory breaks the rules, but the kernel's short count must still not pass
 * for success. */
static void a_short_cma_read_is_an_error(void)
{
    struct ends ends = open_ends(&host_medium, &host_medium, "");
    skip_without_cma(&ends);
    check_ok(process_call(ends.remote->owner->home, protect, &ends.remote->place, sizeof(store)));
    plan *moves = plan_of(&ends, FAR_READ, 32 * FAR_KIB);
    job *moving = job_start(moves, NULL);
    check(job_wait(moving, PATIENCE) > FAR_PENDING);
    plan_check_partial(moves, job_results(moving));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(ordinary_memory_goes_by_block_size),
        TEST(the_threshold_is_an_option),
        TEST(a_source_from_the_allocator_is_mapped),
        TEST(a_transfer_may_narrow_the_paths),
        TEST(the_smallest_ring_carries_any_block),
        TEST(each_direction_falls_back_on_its_own),
        TEST(a_denial_after_connecting_falls_back_too),
        TEST(a_denial_in_mid_transfer_loses_nothing),
        TEST(a_dying_process_is_not_taken_for_a_denial),
        TEST(a_forbidden_fallback_fails_and_moves_nothing),
        TEST(two_containers_that_share_one_directory_meet),
        TEST(containers_that_share_nothing_are_told_so),
        TEST(a_short_cma_read_is_an_error),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
