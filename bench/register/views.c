#include "register/register.h"

#include <farcopy/backend/clock.h>

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

/* The batches between clock readings grow, so that reading the clock adds little to a fast
 * operation, and a slow operation does not overrun the round by much. */
far_status bench_repeat(void *repetition, struct bench_round *round)
{
    const struct repetition *what = repetition;
    uint64_t until = far_now() + what->bench->round_time;
    uint64_t number = 0;
    bench_start(round);
    do {
        for (uint64_t end = number + 1 + far_min(number / 8, 1024); number < end; number++)
            FAR_TRY(what->once(what->context, number));
    } while (far_now() < until);
    bench_stop(round);
    round->operations = number;
    return FAR_OK;
}

far_status registered_buffer_open(const struct bench *bench, struct registered_buffer *buffer)
{
    *buffer = (struct registered_buffer){0};
    void *bytes =
        mmap(NULL, REGISTER_POOL_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        return far_fail_errno(errno, "mmap");
    buffer->bytes = memset(bytes, 1, REGISTER_POOL_BYTES);
    FAR_TRY(far_agent_create(NULL, &bench->options, &buffer->agent));
    return far_region_register(buffer->agent, bytes, REGISTER_POOL_BYTES, NULL, &buffer->region);
}

void registered_buffer_close(struct registered_buffer *buffer)
{
    if (buffer->agent)
        (void)far_agent_destroy(buffer->agent);
    if (buffer->bytes)
        (void)munmap(buffer->bytes, REGISTER_POOL_BYTES);
}

far_status registered_buffer_view(void *buffer, uint64_t number)
{
    const struct registered_buffer *memory = buffer;
    far_region *view;
    FAR_TRY(far_region_register(memory->agent, view_at(memory->bytes, number), REGISTER_VIEW_BYTES,
                                NULL, &view));
    return far_region_deregister(view);
}
