/* A load on the GPU that stands for a language model. Like the matrix kernels of one, each of its
 * kernels fills every multiprocessor until it ends, and deals its work out as they become free. */
#ifndef CLI_SERVING_MODEL_H
#define CLI_SERVING_MODEL_H

#include "base/common.h"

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

/* After gpu_use. It lasts as long as the process. */
far_status model_create(unsigned gpu, struct model *model);

/* For each byte that arrives, runs that phase for about 60 ms. Answers with a byte once it has
 * begun, and with its time in 8 bytes at its end. Returns when the socket ends. */
far_status model_serve(const struct model *model, int socket);

#endif
