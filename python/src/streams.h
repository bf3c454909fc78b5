/* Ordering after the CUDA streams of the program. */
#ifndef FAR_PYTHON_STREAMS_H
#define FAR_PYTHON_STREAMS_H

#include "handle.h"

/* The libraries whose current streams count, as in _foreign.py. */
enum { TORCH = 1 << 0, CUPY = 1 << 1, ANY_LIBRARY = 1 << 2 };

/* Which GPUs some memory is on, and which libraries may be working on it. Zero is host memory. */
typedef struct gpu_use {
    uint64_t gpus; /* a bit for each ordinal */
    unsigned libraries;
} gpu_use;

static inline void gpu_use_add(gpu_use *self, gpu_use more)
{
    self->gpus |= more.gpus;
    self->libraries |= more.libraries;
}

/* What the keyword `stream` asks for. Zero means that the keyword was not given. */
typedef struct stream_choice {
    enum { CURRENT_STREAMS, NAMED_STREAM, NO_STREAM } kind;
    far_stream named;
} stream_choice;

/* `object` may be null. */
bool stream_in(PyObject *object, stream_choice *choice);

/* Returns whether there may be a stream to wait for. For host memory this check is the only
 * cost. */
static inline bool follows_streams(const stream_choice *choice, gpu_use use)
{
    return FAR_UNLIKELY(choice->kind == CURRENT_STREAMS ? use.gpus != 0
                                                        : choice->kind == NAMED_STREAM);
}

typedef struct streams {
    size_t count;
    far_stream each[3 * 64]; /* on each GPU PyTorch's, CuPy's and the default one */
} streams;

/* Finds the streams that this thread's next operation must follow. Runs Python code. */
bool streams_find(streams *self, const stream_choice *choice, gpu_use use);

/* Waits for the work now queued on those streams. Runs Python code. */
bool streams_wait(const stream_choice *choice, gpu_use use, uint64_t timeout);

/* Works like streams_wait, under the agent's timeout and its choice to follow streams. */
bool streams_await(handle *agent, const stream_choice *choice, gpu_use use);

/* Works like streams_await, given the argument `stream`, which may be null. */
bool streams_follow(handle *agent, PyObject *stream, gpu_use use);

/* Works like streams_follow for all of the agent's memory. It precedes any call that may tell peers
 * to use that memory. */
bool streams_follow_all(handle *agent, PyObject *stream);

#endif
