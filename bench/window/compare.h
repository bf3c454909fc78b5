/* Compares farcopy's windows with a baseline's, in the same two processes and in alternating
 * rounds. Rank 0 is the origin and prints the rows; rank 1 is the target and runs the origin's
 * commands. */
#ifndef BENCH_WINDOW_COMPARE_H
#define BENCH_WINDOW_COMPARE_H

#include "harness/bench.h"

#include <farcopy/window.h>

#define WINDOW_BYTES 4096

enum window_kind {
    KIND_ALLOCATED,
    KIND_CREATED, /* over the caller's memory */
    KIND_TCP,     /* the same, between agents that have no other path */
    KINDS,
};

/* The first five steps work on the first word of the target's window. */
enum window_step {
    STEP_PUT,   /* and flush */
    STEP_GET,   /* and flush */
    STEP_ADD,   /* fetch the word and add 1 */
    STEP_LOCK,  /* lock exclusively, put and unlock */
    STEP_FENCE, /* put, and fence on both ranks */
    STEP_CREATE,
    STEP_MEMORY,
    STEPS,
};

/* These arrays end with null. */
extern const char *const window_kind_names[];
extern const char *const window_step_names[];

struct bench_window {
    void *handle;
    _Atomic uint64_t *memory; /* this rank's part */
};

/* An implementation of windows. Both ranks make each call. */
struct library {
    const char *name;
    void *context;

    /* Opens a window over `window->memory`, or allocates the memory if that is null. */
    far_status (*open)(void *context, struct bench_window *window);
    far_status (*close)(void *context, struct bench_window *window);

    /* The origin takes `count` steps, which put 1, 2 and so on, and adds what they fetch to `*sum`.
     * It calls bench_start and bench_stop around the steps. The target does its part of each
     * step. */
    far_status (*repeat)(void *context, const struct bench_window *window, enum window_step step,
                         uint64_t count, uint64_t *sum, struct bench_round *round);
};

struct comparison {
    struct bench *bench;
    uint32_t rank;
    enum window_kind kind;
    uint32_t steps; /* a bit for each step to measure */
    far_allgather *allgather;
    void *allgather_context;
    struct library baseline;
    double targets[STEPS];
};

/* Runs the comparison. Both ranks must call it. */
far_status comparison_run(const struct comparison *comparison);

/* Returns farcopy's implementation, on a group of two ranks. */
struct library farcopy_library(far_group *group);

#endif
