/* A GPU load that stands in for a language model. Like a model's matrix kernels, each kernel fills
 * every multiprocessor until it ends, and hands out work to them as they become free. */
#ifndef BENCH_SERVING_MODEL_H
#define BENCH_SERVING_MODEL_H

#include <farcopy/backend/common.h>

enum model_phase {
    MODEL_IDLE,
    MODEL_DECODE,  /* short kernels that are bound by memory */
    MODEL_PREFILL, /* kernels of about 1.5 ms that are bound by arithmetic */
    MODEL_PHASES,
};

struct model {
    unsigned gpu;
    int multiprocessors;
    void *kernel;
    void *stream;
    void *weights;
    void *counters;
};

/* Call gpu_use first. The model is never freed. */
far_status model_create(unsigned gpu, struct model *model);

/* For each byte that arrives on the socket, runs the phase that the byte names for about 60 ms.
 * Replies with one byte once the kernels are launched, and with the elapsed time in 8 bytes when
 * they end. Returns when the socket is closed. */
far_status model_serve(const struct model *model, int socket);

#endif
