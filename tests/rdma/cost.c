/* Usage: build/card/with-cards profile=null build/tests/rdma_cost [ROUNDS]
 *
 * Shows what the rdma path costs the processor, against a card that completes every request at once
 * and moves nothing. A caller and its peer each have 128 regions, as a model's cache has one for
 * each layer. A transfer takes 64 scattered blocks of 4 KiB from every region, and is made anew
 * each time. GPU memory needs LD_LIBRARY_PATH=build/standin.
 *
 * One rail has one caller and one processor, and two rails have two of each. With GPU memory each
 * caller has a GPU, and so a rail, of its own. With host memory the callers share both rails. Two
 * agents are twice the setting of one rail: they share nothing, and so show what the machine
 * allows. The figures are medians of rounds that alternate, and include the stand-in's
 * ibv_post_send. */
#include "gpu/device.h"

#include <farcopy/farcopy.h>

#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

enum {
    REGIONS = 128,
    BLOCK = 4096,
    IN_REGION = 256,
    PICKED = 64,
    BLOCKS = REGIONS * PICKED,
    TRANSFERS = 100, /* by each thread in a round */
    MOST_ROUNDS = 99,
};

typedef struct workload {
    const char *name;
    far_operation operation;
    bool interleaved; /* each block is in another region than the one before */
} workload;

typedef struct caller {
    int processor;
    far_list *lists[2];
    uint32_t indices[2][BLOCKS];
    far_operation operation;
    pthread_barrier_t *start;
} caller;

typedef struct setting {
    unsigned count; /* of rails, processors and callers */
    far_agent *agents[2];
    caller callers[2];
} setting;

static void require(bool condition)
{
    if (condition)
        return;
    (void)fprintf(stderr, "rdma_cost: %s\n", far_last_error());
    exit(1); /* NOLINT(concurrency-mt-unsafe) */
}

static double now(void)
{
    struct timespec time;
    (void)clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

/* `device` is -1 for host memory. */
static void register_regions(far_agent *agent, int device, far_run *runs)
{
    const size_t length = (size_t)IN_REGION * BLOCK;
    char *memory = device >= 0 ? gpu_allocate(device, GPU_PLAIN, REGIONS * length)
                               : mmap(NULL, REGIONS * length, PROT_READ | PROT_WRITE,
                                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    for (size_t i = 0; i < REGIONS; i++, memory += length) {
        far_region *region;
        require(far_region_register(agent, memory, length, NULL, &region) == FAR_OK);
        runs[i] = (far_run){
            .address = (uintptr_t)memory, .length = BLOCK, .stride = BLOCK, .count = IN_REGION};
    }
}

static void open_caller(const setting *self, caller *each, int device)
{
    far_run runs[2][REGIONS];
    void *metadata;
    size_t length;
    far_peer *peer;
    for (int side = 0; side < 2; side++)
        register_regions(self->agents[side], device, runs[side]);
    require(far_agent_metadata(self->agents[1], NULL, 0, &metadata, &length) == FAR_OK &&
            far_peer_add(self->agents[0], metadata, length, &peer) == FAR_OK);
    far_free(metadata);
    for (int side = 0; side < 2; side++)
        require(far_agent_wait_pinned(self->agents[side], FAR_FOREVER) == FAR_OK &&
                far_list_create_runs(self->agents[0], side ? peer : NULL, FAR_KIND_MEMORY,
                                     runs[side], REGIONS, &each->lists[side]) == FAR_OK);
}

static void open_setting(setting *self, unsigned count, const int *processors, bool gpus)
{
    char affinity[32];
    (void)snprintf(affinity, sizeof affinity, "%d,%d", processors[0], processors[count - 1]);
    far_agent_options options = {.size = sizeof options,
                                 .paths = "rdma",
                                 .rdma_devices = count == 1 ? "null_0" : "null_0,null_1",
                                 .affinity = affinity,
                                 .threads = count};
    self->count = count;
    for (int side = 0; side < 2; side++)
        require(far_agent_create(NULL, &options, &self->agents[side]) == FAR_OK);
    for (unsigned i = 0; i < count; i++) {
        self->callers[i].processor = processors[i];
        open_caller(self, &self->callers[i], gpus ? (int)i : -1);
    }
}

static void close_setting(setting *self)
{
    for (unsigned i = 0; i < 2 * self->count; i++)
        require(far_list_release(self->callers[i / 2].lists[i % 2]) == FAR_OK);
    require(far_agent_destroy(self->agents[0]) == FAR_OK &&
            far_agent_destroy(self->agents[1]) == FAR_OK);
}

/* No two blocks are neighbours, so none are merged. */
static void pick_blocks(caller *self, const workload *load)
{
    self->operation = load->operation;
    for (uint32_t side = 0; side < 2; side++)
        for (uint32_t i = 0; i < BLOCKS; i++) {
            uint32_t region = load->interleaved ? i % REGIONS : i / PICKED;
            uint32_t pick = load->interleaved ? i / REGIONS : i % PICKED;
            self->indices[side][i] = region * IN_REGION + pick * (side ? 173 : 61) % IN_REGION;
        }
}

static void *call(void *argument)
{
    caller *self = argument;
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET((size_t)self->processor, &cpus);
    require(sched_setaffinity(0, sizeof cpus, &cpus) == 0);
    (void)pthread_barrier_wait(self->start);
    for (int i = 0; i < TRANSFERS; i++) {
        far_transfer *transfer;
        require(far_transfer_make(self->operation, self->lists[0], self->indices[0], self->lists[1],
                                  self->indices[1], BLOCKS, NULL, &transfer) == FAR_OK &&
                far_transfer_post(transfer) == FAR_OK &&
                far_transfer_wait(transfer, FAR_FOREVER) == FAR_OK &&
                far_transfer_release(transfer) == FAR_OK);
    }
    return NULL;
}

/* Returns the nanoseconds for each block of all callers. */
static double run_round(caller *const *callers, unsigned count, const workload *load)
{
    pthread_t threads[2];
    pthread_barrier_t start;
    require(pthread_barrier_init(&start, NULL, count) == 0);
    for (unsigned i = 0; i < count; i++) {
        pick_blocks(callers[i], load);
        callers[i]->start = &start;
    }
    double began = now();
    for (unsigned i = 0; i < count; i++)
        require(pthread_create(&threads[i], NULL, call, callers[i]) == 0);
    for (unsigned i = 0; i < count; i++)
        require(pthread_join(threads[i], NULL) == 0);
    double took = now() - began;
    (void)pthread_barrier_destroy(&start);
    return took / (count * (double)TRANSFERS * BLOCKS);
}

static int by_value(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, by_value);
    return values[count / 2];
}

static void measure(const int *processors, size_t rounds, bool gpus)
{
    static const workload loads[] = {{"read, region by region", FAR_READ, false},
                                     {"write, region by region", FAR_WRITE, false},
                                     {"read, regions interleaved", FAR_READ, true},
                                     {"write, regions interleaved", FAR_WRITE, true}};
    static setting one, two, apart;
    open_setting(&one, 1, processors, gpus);
    open_setting(&two, 2, processors, gpus);
    open_setting(&apart, 1, processors + 1, gpus);
    caller *const callers[][2] = {
        {one.callers}, {two.callers, two.callers + 1}, {one.callers, apart.callers}};
    (void)printf("%-28s %10s %10s %6s %10s %6s\n",
                 gpus ? "ns a block, GPU memory" : "ns a block, host memory", "one rail",
                 "two rails", "ratio", "two agents", "ratio");
    for (const workload *load = loads; load < loads + sizeof loads / sizeof *loads; load++) {
        double times[3][MOST_ROUNDS + 1];
        for (size_t round = 0; round <= rounds; round++) /* the first is to warm up */
            for (int i = 0; i < 3; i++)
                times[i][round] = run_round(callers[i], i ? 2 : 1, load);
        double medians[3];
        for (int i = 0; i < 3; i++)
            medians[i] = median(times[i] + 1, rounds);
        (void)printf("%-28s %10.1f %10.1f %6.2f %10.1f %6.2f\n", load->name, medians[0], medians[1],
                     medians[0] / medians[1], medians[2], medians[0] / medians[2]);
    }
    close_setting(&one);
    close_setting(&two);
    close_setting(&apart);
}

int main(int argc, char **argv)
{
    size_t rounds = argc > 1 ? strtoul(argv[1], NULL, 10) : 15;
    cpu_set_t allowed;
    int processors[2];
    int found = 0;
    require(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    for (int i = 0; i < CPU_SETSIZE && found < 2; i++)
        if (CPU_ISSET((size_t)i, &allowed))
            processors[found++] = i;
    if (found < 2 || rounds < 1 || rounds > MOST_ROUNDS) {
        (void)fprintf(stderr, "rdma_cost needs two processors, and 1 to %d rounds\n", MOST_ROUNDS);
        return found < 2 ? 77 : 2;
    }

    if (!gpu_lacking() && gpu_is_standin())
        measure(processors, rounds, true);
    else
        (void)printf("GPU memory is left out: it needs the stand-in CUDA driver\n");
    measure(processors, rounds, false);
    return 0;
}
