/* The end of a same-host connection: which transfers it blocks, and what it must not delay. */
#include "gpu/media.h"
#include "harness/plan.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>

static buffer *open_buffer(node *owner, const medium *kind)
{
    buffer *made = buffer_create(owner, kind, FAR_MIB);
    buffer_open(made, 0);
    return made;
}

static plan *one_block(far_operation operation, buffer *local, far_peer *peer, buffer *remote)
{
    plan *moves = plan_create(operation, local, peer, remote, 1);
    plan_add(moves, 0, 0, 4096);
    return moves;
}

/* ---- A write in doubt ---- */

/* Shuts down this process's one same-host connection, as the library does on a malformed answer. */
static far_status break_connection(void *unused)
{
    (void)unused;
    unsigned found = 0;
    for (int descriptor = 0; descriptor < 256; descriptor++) {
        int type = 0;
        int listening = 1;
        socklen_t size = sizeof type;
        char name[128];
        socklen_t name_size = sizeof name;
        if (getsockopt(descriptor, SOL_SOCKET, SO_TYPE, &type, &size) == 0 &&
            getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size) == 0 &&
            getpeername(descriptor, (struct sockaddr *)name, &name_size) == 0 &&
            type == SOCK_SEQPACKET && !listening && name_size > sizeof(sa_family_t))
            found += shutdown(descriptor, SHUT_RD) == 0;
    }
    check(found == 1);
    return FAR_OK;
}

static void break_under_a_write(bool removes)
{
    static const far_transfer_options on_ring = {.paths = "ring"};
    static const far_transfer_options on_tcp = {.paths = "tcp"};
    node *writer = node_start(process_start(NULL), "writer", NULL);
    node *owner = node_start(process_start(NULL), "owner", NULL);
    buffer *remote = open_buffer(owner, &host_medium);
    far_peer *peer = node_meet(writer, owner);
    plan *early = one_block(FAR_WRITE, open_buffer(writer, &host_medium), peer, remote);
    plan *late = one_block(FAR_WRITE, open_buffer(writer, &host_medium), peer, remote);
    plan_verify(late, &on_tcp);
    plan_verify(late, &on_ring);

    process_stop(owner->home);
    job *in_doubt = job_start(early, &on_ring);
    check_ok(process_call(writer->home, break_connection, NULL, 0));
    far_status status = job_wait(in_doubt, PATIENCE);
    if (removes) {
        process_resume(owner->home);
        blob metadata = node_metadata(owner, NULL, 0);
        process_stop(owner->home);
        check_ok(node_remove(writer, peer));
        late->peer = node_load(writer, metadata);
    }
    outcome held =
        plan_run(late, &(far_transfer_options){.paths = "tcp", .timeout = 100 * FAR_MILLISECOND});
    job *waiting = job_start(late, &on_tcp);
    process_resume(owner->home);
    check_status(status, FAR_ERR_UNKNOWN_OUTCOME);
    check_error(far_fail(held.status, "%s", held.message), FAR_ERR_TIMEOUT, "an earlier write");
    check_ok(job_wait(waiting, PATIENCE));
    check_ok(node_notify(writer, late->peer, "", 0));
    buffer_check(remote);
}

static void a_broken_connection_holds_back_other_paths(void)
{
    break_under_a_write(false);
}

static void it_does_so_when_the_peer_is_added_again(void)
{
    break_under_a_write(true);
}

/* ---- The loop ---- */

/* Has `here` serve a notification and end a transfer by its deadline, both of which need its loop.
 */
static void check_loop_runs(node *here, node *bystander, node *stopped, blob stopped_metadata)
{
    far_peer *silent = node_load(here, stopped_metadata);
    buffer *own = open_buffer(here, &host_medium);
    plan *nothing = plan_create(FAR_WRITE, own, silent, own, 1);
    far_transfer_options brief = {.notification = "", .deadline = 20 * FAR_MILLISECOND};
    check_status(plan_run(nothing, &brief).status, FAR_ERR_TIMEOUT);
    check_ok(node_notify(bystander, node_meet(bystander, here), "", 0));
    process_resume(stopped->home);
}

/* To the owner, each visitor looks like a process whose threads are dying. A loop that waited half
 * a second for each to die would let the later ones time out. */
static void the_loop_does_not_wait_for_a_dying_peer(void)
{
    enum { VISITORS = 12 };
    node *owner = node_start(process_start(NULL), "owner", NULL);
    buffer *remote = open_buffer(owner, &host_medium);
    process_deny(owner->home, SYS_process_vm_readv, ESRCH);
    job *visits[VISITORS];
    for (unsigned i = 0; i < VISITORS; i++) {
        node *visitor = node_start(NULL, test_text("visitor %u", i), "threads=1 timeout=4s");
        visits[i] = job_create(one_block(FAR_READ, open_buffer(visitor, &host_medium),
                                         node_meet(visitor, owner), remote),
                               NULL);
    }
    for (unsigned i = 0; i < VISITORS; i++)
        check_ok(job_post(visits[i]));
    for (unsigned i = 0; i < VISITORS; i++)
        check_ok(job_wait(visits[i], PATIENCE));
}

static void a_peer_that_only_seems_to_die_is_read_on_ring(void)
{
    node *reader = node_start(process_start(NULL), "reader", "log=error");
    node *owner = node_start(NULL, "owner", NULL);
    buffer *remote = open_buffer(owner, &host_medium);
    plan *moves =
        one_block(FAR_READ, open_buffer(reader, &host_medium), node_meet(reader, owner), remote);
    plan_verify(moves, NULL);
    process_deny(reader->home, SYS_process_vm_readv, ESRCH);
    outcome ended = plan_verify(moves, NULL);
    check(strcmp(ended.path, "ring") == 0 && ended.fallback);
}

/* The survivor has a copy on its GPU that takes seconds when the other process dies. */
static void lose_a_peer_under_a_gpu_copy(far_operation operation)
{
    if (gpu_lacking() || !gpu_is_standin())
        skip_because("only the stand-in driver can be slowed down");
    node *stopped = node_start(process_start(NULL), "stopped", NULL);
    blob stopped_metadata = node_metadata(stopped, NULL, 0);
    node *bystander = node_start(NULL, "bystander", NULL);
    node *victim = node_start(process_start(NULL), "doomed", NULL);
    buffer *source = open_buffer(victim, &mapped_medium);
    test_setenv("STANDIN_CUDA_DELAY", "3000000");
    node *survivor = node_start(process_start(NULL), "survivor", NULL);
    buffer *destination = open_buffer(survivor, &gpu_medium);
    plan *moves = operation == FAR_READ
                      ? one_block(FAR_READ, destination, node_meet(survivor, victim), source)
                      : one_block(FAR_WRITE, source, node_meet(victim, survivor), destination);
    job *moving = job_start(moves, NULL);
    check_status(job_wait(moving, 500 * FAR_MILLISECOND), FAR_PENDING);
    process_stop(stopped->home);
    process_kill(victim->home);

    check_loop_runs(survivor, bystander, stopped, stopped_metadata);
    if (operation == FAR_READ) {
        check_status(job_wait(moving, 0), FAR_PENDING);
        check_status(job_wait(moving, PATIENCE), FAR_ERR_PEER_LOST);
    } else {
        check(node_describe(survivor).sessions == 2);
        check_ok(node_revoke(survivor, "doomed"));
        check(node_describe(survivor).sessions == 1);
    }
}

static void the_initiators_loop_does_not_wait_for_the_gpu(void)
{
    lose_a_peer_under_a_gpu_copy(FAR_READ);
}

static void the_owners_loop_does_not_wait_for_the_gpu(void)
{
    lose_a_peer_under_a_gpu_copy(FAR_WRITE);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_broken_connection_holds_back_other_paths),
        TEST(it_does_so_when_the_peer_is_added_again),
        TEST(the_loop_does_not_wait_for_a_dying_peer),
        TEST(a_peer_that_only_seems_to_die_is_read_on_ring),
        TEST(the_initiators_loop_does_not_wait_for_the_gpu),
        TEST(the_owners_loop_does_not_wait_for_the_gpu),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
