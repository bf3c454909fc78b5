/* Reads across an NVLink domain. The owner's process sees another boot id, and so is another host.
 */
#include "gpu/buffer_pair.h"

#include <stdio.h>

static node *start_elsewhere(const char *options)
{
    need_fabric();
    char *path = test_text("%s/boot_id", test_directory());
    FILE *file = fopen(path, "we");
    check(file && fputs("00000000-0000-4000-8000-000000000001\n", file) >= 0 && fclose(file) == 0);
    const char *const launcher[] = {
        "unshare", "--map-root-user",
        "--mount", "sh",
        "-c",      "mount --bind \"$0\" /proc/sys/kernel/random/boot_id && exec \"$@\"",
        path,      NULL};
    if (!process_can_launch(launcher))
        skip_because("no mount namespace is to be had");
    return node_start(process_start(launcher), "owner",
                      test_text("advertise=127.0.0.1 %s", options));
}

static buffer_pair across(const medium *remote, uint64_t bytes)
{
    node *owner = start_elsewhere("");
    return pair_open(start_apart("reader", NULL), &gpu_medium, owner, remote, bytes);
}

static plan *large(buffer_pair two, far_operation operation)
{
    return scattered(two, operation, 2000, 16 * FAR_KIB);
}

static void check_path(const plan *moves, const char *path)
{
    outcome ended = plan_verify(moves, NULL);
    check_that(strcmp(ended.path, path) == 0 && !ended.fallback, "the path was '%s': %s",
               ended.path, ended.reason);
}

/* The chain has more links than one reply. */
static void a_large_read_is_made_in_place(void)
{
    node *owner = start_elsewhere("");
    node *reader = start_apart("reader", NULL);
    buffer *local = buffer_create(reader, &gpu_medium, 3 * FAR_MIB);
    buffer *remote = buffer_create(owner, &fabric_medium, 262 * FAR_MIB);
    buffer_open(local, 0);
    buffer_open(remote, 0);
    plan *moves = plan_create(FAR_READ, local, node_meet(reader, owner), remote, 2);
    plan_add(moves, 1, 3, FAR_MIB);
    plan_add(moves, FAR_MIB + 1, 260 * FAR_MIB - 5000, FAR_MIB);
    outcome ended = plan_run(moves, NULL);
    check_ok(ended.status);
    check_that(strcmp(ended.path, "cuda") == 0, "it says: %s", ended.reason);
    plan_apply(moves);
    buffer_check(local);
}

static void small_reads_and_writes_take_the_network(void)
{
    buffer_pair two = across(&fabric_medium, 3 * FAR_MIB);
    check_path(large(two, FAR_READ), "cuda");
    check_path(scattered(two, FAR_READ, 3, 100), "tcp");
    check_path(large(two, FAR_WRITE), "tcp");
}

static void other_memory_and_other_domains_take_the_network(void)
{
    for (int imex = 0; imex < 2; imex++) {
        if (!imex)
            need_standin("take a process's IMEX channel away");
        test_setenv("STANDIN_CUDA_IMEX", imex ? "1" : "0");
        buffer_pair two = across(imex ? &chain_medium : &fabric_medium, 3 * FAR_MIB);
        check_path(large(two, FAR_READ), "tcp");
        check_path(large(two, FAR_READ), "tcp");
    }
}

static void an_owner_without_the_path_gives_no_handles(void)
{
    node *owner = start_elsewhere("paths=tcp");
    buffer_pair two =
        pair_open(start_apart("reader", NULL), &gpu_medium, owner, &fabric_medium, 3 * FAR_MIB);
    check_path(large(two, FAR_READ), "tcp");
}

enum parting { DEREGISTERED, REVOKED, ASLEEP, KILLED, REMOVED };

/* The import would still give bytes. Either a read or the reader's remap scan has to find out. */
static void check_parting(enum parting parting, bool reads)
{
    static const far_status errors[] = {FAR_ERR_STALE, FAR_ERR_REVOKED, FAR_ERR_STALE,
                                        FAR_ERR_PEER_LOST};
    buffer_pair two = across(&fabric_medium, LARGE);
    node *reader = two.local->owner;
    node *owner = two.remote->owner;
    plan *moves = large(two, FAR_READ);
    check_path(moves, "cuda");
    size_t before = free_bytes(reader);
    if (parting == DEREGISTERED)
        buffer_close(two.remote);
    else if (parting == REVOKED)
        check_ok(node_revoke(owner, "reader"));
    else if (parting == ASLEEP)
        put_to_sleep(two.remote);
    else if (parting == KILLED)
        process_kill(owner->home);
    else
        check_ok(node_remove(reader, two.peer));
    if (reads && parting != REMOVED)
        check_status(plan_run(moves, NULL).status, errors[parting]);
    check_soon(free_bytes(reader) > before + LARGE / 2);
    if (parting == ASLEEP)
        wake(two.remote);
    test_clean_up();
}

static void the_owner_can_shut_the_door(void)
{
    for (int round = 0; round < 9; round++)
        check_parting((enum parting)(round / 2), round % 2);
}

static void a_read_after_a_wake_up_moves_the_new_bytes(void)
{
    buffer_pair two = across(&fabric_medium, 3 * FAR_MIB);
    plan *moves = large(two, FAR_READ);
    for (int round = 0; round < 3; round++) {
        check_path(moves, "cuda");
        put_to_sleep(two.remote);
        wake(two.remote);
        plan_verify(moves, NULL);
    }
}

/* Its bytes may all have landed, and only the owner can vouch for them. */
static void a_stopped_owner_stalls_a_read_that_can_be_cancelled(void)
{
    for (int imported = 0; imported < 2; imported++) {
        buffer_pair two = across(&fabric_medium, 3 * FAR_MIB);
        plan *moves = large(two, FAR_READ);
        plan_verify(imported ? moves : scattered(two, FAR_READ, 3, 100), NULL);
        process_stop(two.remote->owner->home);
        job *cancelled = job_start(moves, NULL);
        check_status(job_wait(cancelled, 100 * FAR_MILLISECOND), FAR_PENDING);
        (void)job_cancel(cancelled);
        check_status(job_wait(cancelled, PATIENCE), FAR_ERR_CANCELLED);
        job *orphaned = job_start(moves, NULL);
        check_status(job_wait(orphaned, 50 * FAR_MILLISECOND), FAR_PENDING);
        if (imported)
            check_ok(node_remove(two.local->owner, two.peer));
        process_resume(two.remote->owner->home);
        check((job_wait(orphaned, PATIENCE) == FAR_OK) == !imported);
        test_clean_up();
    }
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_large_read_is_made_in_place),
        TEST(small_reads_and_writes_take_the_network),
        TEST(other_memory_and_other_domains_take_the_network),
        TEST(an_owner_without_the_path_gives_no_handles),
        TEST(the_owner_can_shut_the_door),
        TEST(a_read_after_a_wake_up_moves_the_new_bytes),
        TEST(a_stopped_owner_stalls_a_read_that_can_be_cancelled),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
