#include "bench_register.h"

#include "base/clock.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

/* The batches between clock readings grow, so that reading the clock adds little to a fast
 * operation, and a slow operation does not overrun the round by much. */
far_status bench_repeat(void *repetition, struct bench_round *round)
{
    const struct repetition *what = repetition;
    uint64_t until = far_now() + what->bench->round_time;
    uint64_t turn = 0;
    bench_start(round);
    do {
        for (uint64_t end = turn + 1 + far_min(turn / 8, 1024); turn < end; turn++)
            FAR_TRY(what->once(what->context, turn));
    } while (far_now() < until);
    bench_stop(round);
    round->operations = turn;
    return FAR_OK;
}

far_status known_memory_open(const struct bench *bench, struct known_memory *known)
{
    *known = (struct known_memory){0};
    void *bytes =
        mmap(NULL, REGISTER_POOL_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        return far_fail_errno(errno, "mmap");
    known->bytes = memset(bytes, 1, REGISTER_POOL_BYTES);
    FAR_TRY(far_agent_create(NULL, &bench->options, &known->agent));
    return far_region_register(known->agent, bytes, REGISTER_POOL_BYTES, NULL, &known->region);
}

void known_memory_close(struct known_memory *known)
{
    if (known->agent)
        (void)far_agent_destroy(known->agent);
    if (known->bytes)
        (void)munmap(known->bytes, REGISTER_POOL_BYTES);
}

far_status known_memory_view(void *known, uint64_t turn)
{
    const struct known_memory *memory = known;
    far_region *view;
    FAR_TRY(far_region_register(memory->agent, view_at(memory->bytes, turn), REGISTER_VIEW_BYTES,
                                NULL, &view));
    return far_region_deregister(view);
}
