/* The steps of `farcopy bench window`, implemented with farcopy. */
#include "window/compare.h"

static far_status open_window(void *group, struct bench_window *window)
{
    far_window *handle;
    void *memory = (void *)window->memory;
    FAR_TRY(memory ? far_window_create(group, memory, WINDOW_BYTES, &handle)
                   : far_window_allocate(group, WINDOW_BYTES, &memory, &handle));
    *window = (struct bench_window){handle, memory};
    return FAR_OK;
}

static far_status close_window(void *group, struct bench_window *window)
{
    (void)group;
    return far_window_free(window->handle);
}

/* `*word` holds the value to put, or receives the value that is fetched. */
static inline far_status take_step(far_window *window, enum window_step step, uint64_t *word)
{
    static const uint64_t one = 1;
    switch (step) {
    case STEP_PUT:
        FAR_TRY(far_window_put(window, word, sizeof *word, 1, 0, NULL));
        return far_window_flush(window, 1);
    case STEP_GET:
        FAR_TRY(far_window_get(window, word, sizeof *word, 1, 0, NULL));
        return far_window_flush(window, 1);
    case STEP_ADD:
        return far_window_fetch_and_op(window, &one, word, FAR_UINT64, FAR_SUM, 1, 0);
    case STEP_LOCK:
        FAR_TRY(far_window_lock_deferred(window, 1, FAR_LOCK_EXCLUSIVE));
        FAR_TRY(far_window_put(window, word, sizeof *word, 1, 0, NULL));
        return far_window_unlock(window, 1);
    default:
        FAR_TRY(far_window_put(window, word, sizeof *word, 1, 0, NULL));
        return far_window_fence(window);
    }
}

static far_status repeat(void *group, const struct bench_window *window, enum window_step step,
                         uint64_t count, uint64_t *sum, struct bench_round *round)
{
    far_group_info info = FAR_INIT(info);
    FAR_TRY(far_group_describe(group, &info));
    if (info.rank == 1) {
        for (uint64_t i = 0; step == STEP_FENCE && i < count; i++)
            FAR_TRY(far_window_fence(window->handle));
        return FAR_OK;
    }
    bench_start(round);
    for (uint64_t i = 1; i <= count; i++) {
        uint64_t word = i;
        FAR_TRY(take_step(window->handle, step, &word));
        *sum += word;
    }
    bench_stop(round);
    return FAR_OK;
}

struct library farcopy_library(far_group *group)
{
    return (struct library){"farcopy", group, open_window, close_window, repeat};
}
