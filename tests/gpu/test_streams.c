/* Waiting for the program's streams, and above all for default streams, of which each GPU has one
 * under the same handle. */
#include "gpu/device.h"
#include "harness/plan.h"

#include <farcopy/backend/common.h>

#include <dlfcn.h>
#include <semaphore.h>
#include <stdlib.h>

enum { BYTES = 4096 };

#define A_WHILE (20 * FAR_MILLISECOND)

static struct {
    int (*retain)(void **context, int device);
    int (*set_current)(void *context);
    int (*launch)(void *stream, void (*function)(void *), void *argument);
} cuda;

/* -1 leaves the thread without a context. */
static void make_current(int device)
{
    void *context = NULL;
    check(device < 0 || cuda.retain(&context, device) == 0);
    check(cuda.set_current(context) == 0);
}

static void stand_still(void *lifted)
{
    while (sem_wait(lifted) != 0)
        continue;
    (void)sem_post(lifted);
}

static void lift(void *lifted)
{
    (void)sem_post(lifted);
}

/* Holds up a GPU's default stream until it is lifted, at the latest when the test ends. */
static sem_t *stall(int device)
{
    static sem_t stalls[16];
    static size_t used;
    sem_t *lifted = &stalls[used++];
    check(sem_init(lifted, 0, 0) == 0);
    make_current(device);
    check(cuda.launch(NULL, stand_still, lifted) == 0);
    make_current(-1);
    test_defer(lift, lifted);
    return lifted;
}

static void release(void *transfer)
{
    (void)far_transfer_release(transfer);
}

/* A copy within one GPU, which has run once so that nothing is left to set up. */
static far_transfer *copy_on(int device)
{
    if (gpu_lacking())
        skip_because("%s", gpu_lacking());
    if (gpu_count() <= device)
        skip_because("it needs two GPUs");
    if (getenv("FARCOPY_TEST_COMPUTE_SANITIZER"))
        skip_because("under compute-sanitizer no launch passes a stalled stream");
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    check(driver);
    *(void **)&cuda.retain = dlsym(driver, "cuDevicePrimaryCtxRetain");
    *(void **)&cuda.set_current = dlsym(driver, "cuCtxSetCurrent");
    *(void **)&cuda.launch = dlsym(driver, "cuLaunchHostFunc");
    make_current(-1);

    void *memory = gpu_allocate(device, GPU_PLAIN, (size_t)2 * BYTES);
    test_defer(gpu_free, memory);
    far_agent *agent = node_start(NULL, "here", NULL)->agent;
    far_block from = {(uintptr_t)memory, BYTES, 0};
    far_block to = {from.address + BYTES, BYTES, 0};
    far_region *region;
    far_transfer *transfer;
    check_ok(far_region_register(agent, memory, (size_t)2 * BYTES, NULL, &region));
    check_ok(far_transfer_create(agent, FAR_READ, &to, NULL, &from, 1, NULL, &transfer));
    test_defer(release, transfer);
    check_ok(far_transfer_post(transfer));
    check_ok(far_transfer_wait(transfer, PATIENCE));
    return transfer;
}

static void check_held_up_by(far_transfer *transfer, sem_t *stalled)
{
    check_status(far_transfer_wait(transfer, A_WHILE), FAR_PENDING);
    lift(stalled);
    check_ok(far_transfer_wait(transfer, PATIENCE));
}

static void the_default_stream_is_that_of_the_memory_and_of_the_thread(void)
{
    static const struct {
        int current;
        int stalled;
    } cases[] = {{0, 1}, {-1, 1}, {1, 1}, {0, 0}};
    (void)copy_on(0); /* so that GPU 0 is the first in use */
    far_transfer *transfer = copy_on(1);
    far_transfer_options after = {.size = sizeof after, .flags = FAR_TRANSFER_AFTER_STREAM};
    check_ok(far_transfer_configure(transfer, &after));
    for (size_t i = 0; i < FAR_COUNT(cases); i++) {
        sem_t *stalled = stall(cases[i].stalled);
        make_current(cases[i].current);
        check_ok(far_transfer_post(transfer));
        check_held_up_by(transfer, stalled);
    }
}

static void a_post_follows_the_gpus_that_it_names_and_no_other(void)
{
    far_transfer *transfer = copy_on(1);
    far_stream streams[] = {{.device = 1}, {.device = 0}};
    check_ok(far_streams_wait(streams, 2, PATIENCE));
    sem_t *other = stall(0);
    sem_t *own = stall(1);
    make_current(0);
    check_ok(far_transfer_post_after(transfer, streams, 1));
    check_held_up_by(transfer, own);
    check_ok(far_transfer_post_after(transfer, streams, 2));
    check_held_up_by(transfer, other);

    far_transfer_info info = FAR_INIT(info);
    check_ok(far_transfer_describe(transfer, &info));
    check(info.gpus == 1U << 1);
}

static void a_wait_ends_with_its_stream_or_its_timeout(void)
{
    far_transfer *transfer = copy_on(0);
    far_stream stream = {.device = 0};
    check_ok(far_streams_wait(&stream, 1, 0));
    sem_t *stalled = stall(0);
    check_status(far_streams_wait(&stream, 1, A_WHILE), FAR_PENDING);
    check_ok(far_transfer_post_after(transfer, &stream, 1));
    check_held_up_by(transfer, stalled);
    check_ok(far_streams_wait(&stream, 1, FAR_FOREVER));
}

static void a_post_with_a_bad_stream_changes_nothing(void)
{
    far_transfer *transfer = copy_on(0);
    far_stream streams[] = {{.device = 0}, {.device = 64}};
    (void)stall(0);
    check_error(far_transfer_post_after(transfer, streams, 2), FAR_ERR_LIMIT, "GPU 64");
    check_error(far_transfer_post_after(transfer, NULL, 1), FAR_ERR_INVALID, "streams");
    check_ok(far_transfer_post(transfer));
    check_ok(far_transfer_wait(transfer, PATIENCE));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(the_default_stream_is_that_of_the_memory_and_of_the_thread),
        TEST(a_post_follows_the_gpus_that_it_names_and_no_other),
        TEST(a_wait_ends_with_its_stream_or_its_timeout),
        TEST(a_post_with_a_bad_stream_changes_nothing),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
