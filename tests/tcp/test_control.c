/* The control channel, through a backend whose card moves nothing: it completes a chunk at once, or
 * keeps it until it is told to fail. Both agents are in this process, with a relay between them. */
#include "tcp/relay.h"

#include <farcopy/backend/network.h>
#include <farcopy/backend/sync.h>
#include <farcopy/backend/table.h>

#include <dlfcn.h>

enum { ECHO = 'e', FENCE = 'f', REFUSE = 'r', MOST_SERVED = 4096 };

static struct toy {
    relay *between;
    duo *two;
    far_control *_Atomic control;
    far_route *route;
    far_rail *rail;
    far_mutex lock;
    far_chunk_queue posted;

    /* The test sets these. */
    atomic_bool stuck;        /* the card completes nothing */
    atomic_bool puts_off;     /* the service gives FAR_PENDING */
    atomic_bool closes_late;  /* and so does closing a client */
    atomic_bool fences_ended; /* a fenced chunk counts as done */

    _Atomic unsigned submitted, put_off, fences, opened, resets, clients, answers;
    _Atomic far_status last_reset, last_answer;
    char last_error[FAR_MESSAGE_BYTES];
    _Atomic size_t served_count;
    uint32_t served[MOST_SERVED];
} * toy;

/* ---- The owner's side ---- */

static far_status serve(void *state, far_session *session, void **client, far_reader *request,
                        far_writer *reply)
{
    (void)state, (void)session;
    toy->clients += !*client;
    *client = toy;
    if (toy->puts_off) {
        toy->put_off++;
        return FAR_PENDING;
    }
    uint64_t kind = far_read_number(request, 1);
    if (kind == REFUSE)
        return far_fail(FAR_ERR_PERMISSION, "the toy refuses");
    toy->fences += kind == FENCE;
    far_write_bytes(reply, request->at, request->left);
    if (kind == ECHO) {
        toy->served[toy->served_count % MOST_SERVED] = (uint32_t)far_read_number(request, 4);
        toy->served_count++;
    }
    return FAR_OK;
}

static far_status close_client(void *state, void *client)
{
    (void)state, (void)client;
    if (toy->closes_late)
        return FAR_PENDING;
    toy->clients--;
    return FAR_OK;
}

/* ---- The initiator's side ---- */

static void fail_card(void)
{
    far_lock(&toy->lock);
    if (toy->posted.first)
        far_control_fence(toy->control, &toy->posted, (char[]){FENCE}, 1, 0);
    far_unlock(&toy->lock);
}

static void on_opened(void *context)
{
    (void)context;
    toy->opened++;
    far_rail_set_up(toy->rail, true);
}

static void on_reset(void *context, far_status status)
{
    (void)context;
    far_error cause;
    far_error_keep(&cause, status);
    far_rail_set_up(toy->rail, false);
    fail_card();
    toy->last_reset = status;
    toy->resets++;
    if (status != FAR_ERR_CLOSED)
        far_route_fail(toy->route, far_error_raise(&cause));
}

static void on_fenced(void *context, far_chunk *chunk, const far_reader *reply)
{
    (void)context;
    if (reply && toy->fences_ended)
        far_chunk_set_outcome(chunk, FAR_OK);
}

static far_status open_backend(far_agent *agent, unsigned index, uint32_t allowed, void **state)
{
    static const far_net_service_ops ops = {sizeof ops, serve,    close_client,
                                            on_opened,  on_reset, on_fenced};
    (void)index, (void)allowed;
    return far_net_service_open(agent, "toy", &ops, NULL, (far_net_service **)state);
}

static void close_backend(void *state)
{
    far_net_service_close(state);
}

static bool probe(void *state, unsigned path, char *detail, size_t size)
{
    (void)state, (void)path;
    return snprintf(detail, size, "a toy") > 0;
}

static far_status open_link(void *state, far_link *link, void **context)
{
    static const far_route_shape shape = {.flags = FAR_ROUTE_EAGER,
                                          .chunk_bytes = FAR_MIB,
                                          .chunk_blocks = 16,
                                          .queue_depth = 4,
                                          .max_pollers = 1};
    FAR_TRY(far_route_create(link, &shape, &toy->route));
    FAR_TRY(far_rail_add(toy->route, "toy", NULL, &toy->rail));
    FAR_TRY(far_control_open(state, link, NULL, (far_control **)context));
    toy->control = *context;
    return FAR_OK;
}

static void close_link(void *context)
{
    far_control_close(context);
}

static far_status route(void *context, const far_query *query, far_answer *answer)
{
    FAR_TRY(far_control_check(context, query, answer));
    answer->route = toy->route;
    return FAR_OK;
}

static void submit(void *context, far_chunk *chunk)
{
    far_status status = far_control_admit(context, chunk);
    if (status != FAR_OK || !toy->stuck) {
        toy->submitted++;
        far_chunk_done(chunk, status);
        return;
    }
    far_lock(&toy->lock);
    far_chunk_push(&toy->posted, chunk);
    far_unlock(&toy->lock);
    toy->submitted++;
}

static void cancel_pending(void *context)
{
    (void)context;
    fail_card();
}

/* ---- What the cases share ---- */

static void release_owner(void *unused)
{
    (void)unused;
    toy->closes_late = toy->puts_off = false;
}

static job *start_write(const char *paths)
{
    return job_start(duo_small(toy->two, FAR_WRITE, 8), &(far_transfer_options){.paths = paths});
}

static void check_write(const char *paths, far_status expected)
{
    job *write = start_write(paths);
    check_status(job_wait(write, PATIENCE), expected);
    job_release(write);
}

static void on_answer(void *argument, far_status status, far_reader *reply)
{
    check(!reply == (status != FAR_OK));
    check(!reply || far_read_number(reply, 4) == (uintptr_t)argument);
    (void)snprintf(toy->last_error, sizeof toy->last_error, "%s", reply ? "" : far_last_error());
    toy->last_answer = status;
    toy->answers++;
}

static void send_request(uint8_t kind, uint32_t number, size_t length, size_t reply_capacity)
{
    uint8_t request[FAR_MAX_CONTROL] = {kind};
    memcpy(request + 1, &number, sizeof number);
    check_ok(far_control_send(toy->control, request, length, reply_capacity, on_answer,
                              far_pointer(number)));
}

static far_status ask(uint8_t kind, size_t length, size_t reply_capacity)
{
    unsigned before = toy->answers;
    send_request(kind, 0, length, reply_capacity);
    check_soon(toy->answers > before);
    return toy->last_answer;
}

/* Ends with one connection, and a client that the service knows. */
static void open_toy(const char *owner_paths)
{
    static const char *const paths[] = {"toy", NULL};
    static const far_backend table = {.version = FAR_BACKEND_VERSION,
                                      .size = sizeof table,
                                      .name = "toy",
                                      .paths = paths,
                                      .priority = 25,
                                      .open = open_backend,
                                      .close = close_backend,
                                      .probe = probe,
                                      .link_open = open_link,
                                      .link_close = close_link,
                                      .route = route,
                                      .submit = submit,
                                      .cancel_pending = cancel_pending};
    const char *folder = test_text("%s/loader", test_program_directory());
    void *library = dlopen(test_text("%s/loader.so", folder), RTLD_NOW);
    check_that(library, "%s", dlerror());
    *(const far_backend **)dlsym(library, "loader_table") = &table;
    test_setenv("FARCOPY_BACKEND_DIR", folder);

    toy = test_memory(1, sizeof *toy);
    far_mutex_init(&toy->lock);
    toy->two = relay_open(&toy->between, FAR_MIB, "paths=toy,tcp", owner_paths);
    test_defer(release_owner, NULL);
    check_write("toy", FAR_OK);
    check_ok(ask(ECHO, 5, 4));
    toy->answers = toy->submitted = 0;
    toy->served_count = 0;
}

/* ---- Cases ---- */

static void requests_are_served_in_order_and_answered(void)
{
    enum { COUNT = 1000 };
    open_toy("paths=toy,tcp");
    for (uint32_t i = 0; i < COUNT; i++)
        send_request(ECHO, i, test_between(5, FAR_MAX_CONTROL), FAR_MAX_CONTROL);
    check_soon(toy->answers == COUNT);
    check(toy->served_count == COUNT && toy->last_answer == FAR_OK);
    for (uint32_t i = 0; i < COUNT; i++)
        check(toy->served[i] == i);
    check(relay_connections(toy->between) == 2);
}

static void errors_reach_the_request_and_leave_the_client(void)
{
    open_toy("paths=toy,tcp");
    check(ask(REFUSE, 5, 4) == FAR_ERR_PERMISSION && strstr(toy->last_error, "the toy refuses"));
    check(ask(ECHO, 100, 4) == FAR_ERR_PROTOCOL && strstr(toy->last_error, "longer"));
    check_status(far_control_send(toy->control, "", FAR_MAX_CONTROL + 1, 0, NULL, NULL),
                 FAR_ERR_LIMIT);
    check_ok(ask(ECHO, 5, 4));
    check(toy->opened == 1 && toy->resets == 0);
}

static void slow_work_holds_up_nothing_else(void)
{
    open_toy("paths=toy,tcp");
    toy->puts_off = true;
    send_request(ECHO, 7, 5, 4);
    check_soon(toy->put_off > 2);
    check_write("tcp", FAR_OK);
    check(toy->answers == 0);
    toy->puts_off = false;
    check_soon(toy->answers == 1);
    check(toy->last_answer == FAR_OK);
}

static void a_client_outlives_its_connection(void)
{
    open_toy("paths=toy,tcp");
    toy->stuck = true;
    job *write = start_write("toy");
    check_soon(toy->submitted == 1);
    relay_hold(toy->between, 0, TO_OWNER, true);
    send_request(ECHO, 1, 5, 4);
    check_soon(relay_held_bytes(toy->between, 0, TO_OWNER) > 0);
    relay_sever(toy->between, 0);
    send_request(ECHO, 2, 5, 4);
    check_soon(toy->answers == 2);

    /* The first copy of the request arrives after its answer, and is not served. */
    relay_hold(toy->between, 0, TO_OWNER, false);
    check_soon(relay_ended(toy->between, 0));
    check(toy->served_count == 2 && toy->served[0] == 1 && toy->served[1] == 2);
    check(toy->opened == 1 && toy->resets == 0 && toy->clients == 1);
    check_status(job_wait(write, 0), FAR_PENDING);
}

static void silence_on_tcp_does_not_stop_the_card(void)
{
    open_toy("paths=toy,tcp");
    relay_hold(toy->between, 0, TO_CALLER, true);
    send_request(ECHO, 1, 5, 4);
    check_soon(relay_held_bytes(toy->between, 0, TO_CALLER) > 0);
    check_write("toy", FAR_OK);
    check(toy->resets == 0 && toy->answers == 0);
}

static void a_write_in_doubt_is_retried_only_after_the_fence(void)
{
    open_toy("paths=toy,tcp");
    toy->stuck = toy->puts_off = true;
    job *write = start_write("toy");
    check_soon(toy->submitted == 1);
    toy->stuck = false;
    fail_card();
    check_soon(toy->put_off > 2);
    check(toy->submitted == 1);
    toy->puts_off = false;
    check_ok(job_wait(write, PATIENCE));
    check(toy->submitted == 2 && toy->fences == 1 && toy->resets == 0);
}

static void the_backend_may_end_a_fenced_chunk(void)
{
    open_toy("paths=toy,tcp");
    toy->stuck = toy->fences_ended = true;
    job *write = start_write("toy");
    check_soon(toy->submitted == 1);
    fail_card();
    check_ok(job_wait(write, PATIENCE));
    check(toy->submitted == 1);
}

static void abandon_a_write(void)
{
    toy->stuck = toy->puts_off = true;
    job *write = start_write("toy");
    check_soon(toy->submitted == 1);
    (void)job_cancel(write);
    check_status(job_wait(write, PATIENCE), FAR_ERR_UNKNOWN_OUTCOME);
    job_release(write);
    toy->stuck = false;
}

static void an_abandoned_write_holds_back_every_path(void)
{
    open_toy("paths=toy,tcp");
    abandon_a_write();
    job *later = start_write("tcp");
    check_status(job_wait(later, 100 * FAR_MILLISECOND), FAR_PENDING);
    toy->puts_off = false;
    check_ok(job_wait(later, PATIENCE));
    check(toy->fences == 1);
}

static void the_next_link_waits_for_the_client_of_an_abandoned_write(void)
{
    open_toy("paths=toy,tcp");
    abandon_a_write();
    toy->closes_late = true;
    duo *two = toy->two;
    check_ok(node_remove(two->caller, two->peer));
    two->peer = node_meet(two->caller, two->owner);
    job *later = start_write("tcp");
    check_status(job_wait(later, 100 * FAR_MILLISECOND), FAR_PENDING);
    toy->closes_late = false;
    check_ok(job_wait(later, PATIENCE));
    check(toy->clients == 0);
}

static void revoke_or_release(unsigned number, void *unused)
{
    (void)unused;
    if (number == 0) {
        check_ok(node_revoke(toy->two->owner, "caller"));
        check(toy->clients == 0);
    } else {
        test_sleep(50 * FAR_MILLISECOND);
        toy->closes_late = false;
    }
}

static void revoking_ends_the_client_and_its_transfers(void)
{
    open_toy("paths=toy,tcp");
    toy->stuck = toy->closes_late = true;
    job *write = start_write("toy");
    check_soon(toy->submitted == 1);
    test_threads(2, revoke_or_release, NULL);
    toy->stuck = false;
    check_status(ask(ECHO, 5, 4), FAR_ERR_CLOSED);
    check_status(job_wait(write, PATIENCE), FAR_ERR_REVOKED);
    check_write(NULL, FAR_ERR_REVOKED);
    check(toy->last_reset == FAR_ERR_REVOKED);

    (void)node_meet(toy->two->caller, toy->two->owner);
    check_write("toy", FAR_OK);
}

static void newer_metadata_does_not_let_an_older_transfer_in(void)
{
    open_toy("paths=toy,tcp");
    toy->stuck = true;
    job *write = start_write("toy");
    check_soon(toy->submitted == 1);
    check_ok(node_revoke(toy->two->owner, "caller"));
    (void)node_meet(toy->two->caller, toy->two->owner);
    toy->stuck = false;
    fail_card();
    check_status(job_wait(write, PATIENCE), FAR_ERR_REVOKED);
    check_write("toy", FAR_OK);
}

static void revoking_another_agent_does_not_shut_a_transfer_out(void)
{
    open_toy("paths=toy,tcp");
    check_ok(node_revoke(toy->two->owner, "caller"));
    (void)node_meet(toy->two->caller, toy->two->owner);
    toy->stuck = true;
    job *write = start_write("toy");
    check_soon(toy->submitted == 1);
    check_ok(node_revoke(toy->two->owner, "another"));
    (void)node_meet(toy->two->caller, toy->two->owner);
    toy->stuck = false;
    fail_card();
    check_ok(job_wait(write, PATIENCE));
}

static void removing_the_peer_ends_its_client(void)
{
    open_toy("paths=toy,tcp");
    relay_hold_after(toy->between, 0, TO_OWNER, SIZE_MAX); /* only the end is held */
    check_ok(node_remove(toy->two->caller, toy->two->peer));
    check_soon(toy->clients == 0);
    check(!relay_ended(toy->between, 0));
}

static void a_client_without_a_connection_ends(void)
{
    open_toy("paths=toy,tcp");
    relay_spoil(toy->between, 0, TO_OWNER, relay_record(toy->between, 0, TO_OWNER).length + 1);
    check_ok(node_remove(toy->two->caller, toy->two->peer)); /* its goodbye is malformed */
    check_soon(toy->clients == 0);
    check_soon(node_describe(toy->two->owner).sessions == 0);
}

static void an_idle_client_is_given_up_with_its_connection(void)
{
    open_toy("paths=toy,tcp");
    for (unsigned breaks = 0; toy->resets == 0; breaks++) {
        check(breaks < 3);
        unsigned connection = relay_express(toy->between);
        relay_sever(toy->between, connection);
        check_soon(toy->resets > 0 || relay_express(toy->between) > connection);
        if (toy->resets == 0)
            (void)ask(ECHO, 5, 4);
    }
    check(toy->last_reset == FAR_ERR_CLOSED);
    check_write("toy", FAR_OK);
    check(toy->opened == 2 && toy->clients == 0);
}

/* A backend keeps queue pairs for as long as its control has a client. */
static void an_idle_client_is_given_up_if_no_dial_gets_through(void)
{
    open_toy("paths=toy,tcp");
    for (unsigned connection = 2; connection < 16; connection++)
        relay_hold_after(toy->between, connection, TO_CALLER, 0);
    relay_sever(toy->between, 0);
    check_soon(toy->resets > 0);
}

static void an_owner_that_has_ended_fails_the_writes_on_the_card(void)
{
    open_toy("paths=toy,tcp");
    duo *two = toy->two;
    check_ok(node_remove(two->caller, two->peer));
    two = toy->two = duo_open(NULL, FAR_MIB, "paths=toy", "paths=toy"); /* with no relay */
    toy->stuck = true;
    job *write = start_write("toy");
    check_soon(toy->submitted == 1);
    node_destroy(two->owner);
    check_status(job_wait(write, PATIENCE), FAR_ERR_PEER_LOST);
    check_write("toy", FAR_ERR_PEER_LOST);
}

static void requests_to_a_client_that_was_given_up_end(void)
{
    open_toy("paths=toy,tcp");
    toy->puts_off = true;
    send_request(ECHO, 1, 5, 4);
    while (toy->resets == 0) {
        unsigned connection = relay_express(toy->between);
        relay_sever(toy->between, connection);
        check_soon(toy->resets > 0 || relay_express(toy->between) > connection);
        unsigned put_off = toy->put_off;
        check_soon(toy->resets > 0 || toy->put_off > put_off + 3);
    }
    check_soon(toy->answers == 1);
    check(toy->last_answer == FAR_ERR_CLOSED);
    check_status(far_control_send(toy->control, "", 0, 0, NULL, NULL), FAR_ERR_CLOSED);
}

static void an_owner_without_the_service_is_reached_on_another_path(void)
{
    open_toy("paths=toy,tcp");
    check_ok(node_remove(toy->two->caller, toy->two->peer));
    toy->two = duo_open(NULL, FAR_MIB, "paths=toy,tcp", "paths=tcp");
    check_write("toy", FAR_ERR_UNSUPPORTED);
    check(strcmp(plan_verify(duo_small(toy->two, FAR_WRITE, 8), NULL).path, "tcp") == 0);
}

static void the_port_serves_messages_but_no_blocks_without_tcp(void)
{
    open_toy("paths=toy");
    check_write("tcp", FAR_ERR_NO_PATH);
    check_ok(node_notify(toy->two->caller, toy->two->peer, "note", 4));
    duo_check_notified_once(toy->two);
    check(relay_connections(toy->between) == 2);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(requests_are_served_in_order_and_answered),
        TEST(errors_reach_the_request_and_leave_the_client),
        TEST(slow_work_holds_up_nothing_else),
        TEST(a_client_outlives_its_connection),
        TEST(silence_on_tcp_does_not_stop_the_card),
        TEST(a_write_in_doubt_is_retried_only_after_the_fence),
        TEST(the_backend_may_end_a_fenced_chunk),
        TEST(an_abandoned_write_holds_back_every_path),
        TEST(the_next_link_waits_for_the_client_of_an_abandoned_write),
        TEST(revoking_ends_the_client_and_its_transfers),
        TEST(newer_metadata_does_not_let_an_older_transfer_in),
        TEST(revoking_another_agent_does_not_shut_a_transfer_out),
        TEST(removing_the_peer_ends_its_client),
        TEST(a_client_without_a_connection_ends),
        TEST(an_idle_client_is_given_up_with_its_connection),
        TEST(an_idle_client_is_given_up_if_no_dial_gets_through),
        TEST(an_owner_that_has_ended_fails_the_writes_on_the_card),
        TEST(requests_to_a_client_that_was_given_up_end),
        TEST(an_owner_without_the_service_is_reached_on_another_path),
        TEST(the_port_serves_messages_but_no_blocks_without_tcp),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
