/* farcopy's windows beside a rival's, in the same two processes and in alternating rounds. Rank 0
 * is the origin and prints the rows; rank 1 is the target and follows its orders. */
#ifndef CLI_WINDOW_DUEL_H
#define CLI_WINDOW_DUEL_H

#include "bench.h"

#include <farcopy/window.h>

#define DUEL_WINDOW_BYTES 4096

enum duel_kind {
    KIND_ALLOCATED,
    KIND_CREATED, /* over the caller's memory */
    KIND_TCP,     /* the same, between agents that have no other path */
    KINDS,
};

/* The first five work on the first word of the target's window. */
enum duel_step {
    STEP_PUT,   /* and flush */
    STEP_GET,   /* and flush */
    STEP_ADD,   /* fetch it, and add 1 */
    STEP_LOCK,  /* exclusively, put and unlock */
    STEP_FENCE, /* put, and fence on both ranks */
    STEP_CREATE,
    STEP_MEMORY,
    STEPS,
};

/* These end with null. */
extern const char *const duel_kind_names[];
extern const char *const duel_step_names[];

struct exposed {
    void *handle;
    _Atomic uint64_t *memory; /* this rank's part */
};

/* Both ranks make each call. */
struct library {
    const char *name;
    void *context;

    /* Exposes `window->memory`, or if that is null allocates it. */
    far_status (*open)(void *context, struct exposed *window);
    far_status (*close)(void *context, struct exposed *window);

    /* The origin takes `count` steps, which put 1, 2 and so on, and adds up what they fetch in
     * `*sum`. It brackets them with bench_start and bench_stop. The target does what they need. */
    far_status (*repeat)(void *context, const struct exposed *window, enum duel_step step,
                         uint64_t count, uint64_t *sum, struct bench_round *round);
};

struct duel {
    struct bench *bench;
    uint32_t rank;
    enum duel_kind kind;
    uint32_t steps; /* a bit for each that is wanted */
    far_allgather *allgather;
    void *allgather_context;
    struct library rival;
    double targets[STEPS];
};

/* Both ranks call it. */
far_status duel_run(const struct duel *duel);

/* farcopy itself, on a group of two. */
struct library farcopy_library(far_group *group);

#endif
