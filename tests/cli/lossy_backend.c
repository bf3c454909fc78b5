/* Replaces the `shm` backend, and from the chunk numbered LOSE_FROM on reports chunks as done
 * without moving them. A benchmark that checks its bytes must notice. */

#include <farcopy/backend/table.h>

#include <stdatomic.h>
#include <stdlib.h>

static far_backend real = {.size = sizeof real};
static unsigned long lose_from;
static atomic_ulong submitted;

static void submit(void *context, far_chunk *chunk)
{
    if (chunk->kind == FAR_CHUNK_NOTIFY || atomic_fetch_add(&submitted, 1) < lose_from)
        real.submit(context, chunk);
    else
        far_chunk_done(chunk, FAR_OK);
}

const far_backend *far_backend_entry(uint32_t version)
{
    static far_backend table;
    const char *number = getenv("LOSE_FROM");
    if (version != FAR_BACKEND_VERSION || !number || far_backend_builtin("local", &real) != FAR_OK)
        return NULL;
    lose_from = strtoul(number, NULL, 10);
    table = real;
    table.submit = submit;
    return &table;
}
