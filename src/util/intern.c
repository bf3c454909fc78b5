#include <farcopy/backend/intern.h>

#include <stdlib.h>
#include <string.h>

const far_interned *far_intern(far_intern_pool *pool, const void *bytes, size_t length)
{
    for (const far_interned *known = atomic_load(pool); known; known = known->next)
        if (known->length == length && memcmp(known->bytes, bytes, length) == 0)
            return known;
    far_interned *made = malloc(sizeof *made + length);
    if (!made)
        return NULL;
    made->length = length;
    memcpy(made->bytes, bytes, length);
    made->next = atomic_load(pool);
    while (!atomic_compare_exchange_weak(pool, &made->next, made))
        continue;
    return made;
}

void far_intern_clear(far_intern_pool *pool)
{
    for (far_interned *each = atomic_exchange(pool, NULL), *next; each; each = next) {
        next = each->next;
        free(each);
    }
}
