/* What must not wait for a GPU or its driver: posts, waits, registering, and an agent's loops. */
#include "gpu/buffer_pair.h"

static far_status look_for_pin(void *address)
{
    return gpu_is_pinned(*(void **)address) ? FAR_OK : FAR_PENDING;
}

static bool is_pinned(buffer *memory)
{
    return process_call(memory->owner->home, look_for_pin, &memory->place.address, 8) == FAR_OK;
}

/* The pin takes 2.4 s, and the transfers are over before it is. */
static void no_transfer_waits_for_a_pin(void)
{
    need_standin("pin slowly");
    test_setenv("STANDIN_CUDA_PIN_DELAY", "25000");
    for (int ordinary = 0; ordinary < 2; ordinary++) {
        node *alone = start_apart("alone", ordinary ? "gpu_pinning=on" : NULL);
        buffer *host = buffer_create(alone, ordinary ? &host_medium : &mapped_medium, 96 * FAR_MIB);
        buffer *gpu = buffer_create(alone, &gpu_medium, 3 * FAR_MIB);
        buffer_open(host, 0);
        buffer_open(gpu, 0);
        plan *large = plan_create(FAR_WRITE, host, NULL, gpu, 1);
        plan *small = plan_create(FAR_WRITE, host, NULL, gpu, 1);
        plan_add(large, 5, 0, 2 * FAR_MIB);
        plan_add(small, 7, 2 * FAR_MIB, 100);
        check_ok(plan_run(large, NULL).status);
        check_ok(plan_run(small, NULL).status);
        check(!is_pinned(host));
        plan_apply(large);
        plan_apply(small);
        buffer_check(gpu);
        check_soon(is_pinned(host));
    }
}

/* Has this process's driver hold up every launch until the case ends or the stall is lifted: it is
 * asked to unmap a peer's memory while a stream stands still. */
static gpu_stall *jam_driver(node *here)
{
    need_streams();
    buffer_pair two =
        pair_open(here, &gpu_medium, start_apart("lender", NULL), &gpu_medium, 3 * FAR_MIB);
    verify_direction(two, FAR_READ, false);
    char *spare = far_pointer(two.local->place.address);
    gpu_stall *stall = gpu_stall_begin(spare, spare + FAR_MIB, FAR_MIB);
    test_defer(end_stall, stall);
    buffer_close(two.remote);
    return stall;
}

/* Connecting takes the owner's loop. */
static void check_loop_is_free(node *owner, const char *options)
{
    test_sleep(100 * FAR_MILLISECOND); /* for the request that would hold it up */
    node *visitor = node_start(process_start(NULL), "visitor", options);
    buffer_pair hosts = pair_open(visitor, &host_medium, owner, &host_medium, FAR_MIB);
    plan_verify(scattered(hosts, FAR_READ, 3, 100),
                &(far_transfer_options){.timeout = PATIENCE / 4});
}

typedef struct request {
    const char *options;
    const medium *local;
    far_operation operation;
    bool first; /* the owner has yet to export its memory */
} request;

static void the_loop_does_not_wait_for_the_driver(void)
{
    const request *asked = test_data();
    node *owner = start(NULL, "owner", NULL);
    buffer_pair two =
        pair_open(start_apart("caller", asked->options), asked->local, owner, &gpu_medium, FAR_MIB);
    plan *moves = scattered(two, asked->operation, 3, 100);
    if (!asked->first)
        plan_verify(moves, NULL);
    buffer_fill(plan_source(moves));
    gpu_stall *stall = jam_driver(owner);
    job *moving = job_start(moves, NULL);
    check_loop_is_free(owner, asked->options);
    gpu_stall_lift(stall);
    check_ok(job_wait(moving, PATIENCE));
    plan_apply(moves);
    buffer_check(plan_destination(moves));
}

/* The caller's connection breaks while the owner's GPU has yet to write. The owner's loop goes on,
 * and what the caller writes next, on another path, lands last. */
static void a_broken_connection_drains_beside_the_loop(void)
{
    node *owner = start(NULL, "owner", NULL);
    node *caller = start_apart("caller", NULL);
    buffer_pair two = pair_open(caller, &host_medium, owner, &gpu_medium, FAR_MIB);
    far_transfer_options over_tcp = {.paths = "tcp"};
    plan *moves = scattered(two, FAR_WRITE, 100, 8000);
    plan_verify(moves, &over_tcp);
    gpu_stall *stall = jam_driver(owner);
    job *first = job_start(moves, &over_tcp);
    check_status(job_wait(first, 200 * FAR_MILLISECOND), FAR_PENDING);
    (void)job_cancel(first);
    check_status(job_wait(first, PATIENCE), FAR_ERR_UNKNOWN_OUTCOME);
    buffer_fill(two.local);
    job *second = job_start(moves, NULL);
    check_loop_is_free(owner, "paths=tcp");
    check_status(job_wait(second, 0), FAR_PENDING);
    gpu_stall_lift(stall);
    check_ok(job_wait(second, PATIENCE));
    plan_apply(moves);
    buffer_check(two.remote);
}

/* It comes first, while this process has loaded no module. Loading one waits for every stream. */
static void registering_and_whole_blocks_need_no_kernel(void)
{
    need_streams();
    node *alone = start(NULL, "alone", NULL);
    buffer *host = buffer_create(alone, &pinned_medium, 3 * FAR_MIB);
    buffer *gpu = buffer_create(alone, &gpu_medium, 3 * FAR_MIB);
    char *spare = far_pointer(buffer_create(alone, &gpu_medium, FAR_MIB)->place.address);
    gpu_stall *stall = gpu_stall_begin(spare, spare + FAR_KIB, FAR_KIB);
    test_defer(end_stall, stall);
    buffer_open(host, 0);
    buffer_open(gpu, 0);
    plan *moves = plan_create(FAR_WRITE, host, NULL, gpu, 2);
    plan_add(moves, 1, 2, 3);
    plan_add(moves, 100, 200, 2 * FAR_MIB);
    check_ok(plan_run(moves, NULL).status);
    check(gpu_modules_loaded() == 0);

    /* Nor does a post wait for them. */
    plan *many = scattered((buffer_pair){host, NULL, gpu}, FAR_READ, 20, 100);
    job *posted = job_start(many, NULL);
    gpu_stall_lift(stall);
    check_ok(job_wait(posted, PATIENCE));
    check_soon(!gpu_is_standin() || gpu_modules_loaded());
    plan_apply(moves);
    plan_apply(many);
    buffer_check(host);
    buffer_check(gpu);
}

#define LOOP_CASE(title, ...)                                                                      \
    {                                                                                              \
        "the_loop_does_not_wait_for_" title, the_loop_does_not_wait_for_the_driver,                \
            &(const request)                                                                       \
        {                                                                                          \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    }

int main(int argc, char **argv)
{
    const test_case cases[] = {
        TEST(registering_and_whole_blocks_need_no_kernel),
        TEST(no_transfer_waits_for_a_pin),
        LOOP_CASE("an_export", NULL, &gpu_medium, FAR_READ, true),
        LOOP_CASE("a_launch", NULL, &gpu_medium, FAR_WRITE, false),
        LOOP_CASE("a_relay", NULL, &host_medium, FAR_WRITE, false),
        LOOP_CASE("a_gather_for_tcp", "paths=tcp", &host_medium, FAR_READ, false),
        LOOP_CASE("a_scatter_for_tcp", "paths=tcp", &host_medium, FAR_WRITE, false),
        TEST(a_broken_connection_drains_beside_the_loop),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
