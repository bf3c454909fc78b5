#include "group/slab.h"

#include <farcopy/backend/error.h>
#include <farcopy/farcopy.h>

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Slabs grow from one to the next, since a network card may pin all of a slab. */
#define FIRST_SLAB_BYTES FAR_MIB
#define MAX_SLAB_BYTES (4 * FAR_MIB)
#define MAX_SHARING_BYTES (256 * FAR_KIB)

struct far_slab {
    far_refs refs; /* one for each block, and one while it is the current slab */
    uint8_t *memory;
    size_t length;
    size_t used;
};

static size_t page_bytes(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

static far_status create(size_t length, far_slab **slab)
{
    void *memory = NULL;
    FAR_TRY(far_memory_allocate(length, &memory));
    if (!(*slab = malloc(sizeof **slab))) {
        (void)far_memory_free(memory); /* holds no region */
        return FAR_FAIL_MEMORY("a window");
    }
    **slab = (far_slab){.refs = 1, .memory = memory, .length = length};
    return FAR_OK;
}

static void drop(far_slab *slab)
{
    if (!slab || !far_refs_drop(&slab->refs))
        return;
    if (far_memory_free(slab->memory) != FAR_OK)
        far_log(FAR_LOG_WARN, "a window's memory is kept: %s", far_last_error());
    free(slab);
}

static far_status cut(far_slabs *slabs, size_t length, far_slab_block *block)
{
    far_slab *slab = slabs->current;
    size_t alignment = length < page_bytes() ? FAR_CACHE_LINE : page_bytes();
    size_t start = slab ? far_round_up(slab->used, alignment) : 0;
    if (!slab || start + length > slab->length) {
        FAR_TRY(create(slab ? far_min(2 * slab->length, MAX_SLAB_BYTES) : FIRST_SLAB_BYTES, &slab));
        drop(slabs->current);
        slabs->current = slab;
        start = 0;
    }
    slab->used = start + length;
    far_refs_hold(&slab->refs);
    *block = (far_slab_block){slab->memory + start, length, slab};
    return FAR_OK;
}

far_status far_slab_allocate(far_slabs *slabs, size_t length, bool own_pages, far_slab_block *block)
{
    if (length > MAX_SHARING_BYTES) {
        far_slab *own = NULL;
        FAR_TRY(create(length, &own));
        *block = (far_slab_block){own->memory, length, own};
        return FAR_OK;
    }
    far_lock(&slabs->lock);
    far_status status = cut(slabs, own_pages ? far_round_up(length, page_bytes()) : length, block);
    far_unlock(&slabs->lock);
    return status;
}

/* The block's whole pages go back to the system at once. If that fails they go with the slab. */
void far_slab_free(const far_slab_block *block)
{
    if (block->length >= page_bytes() && block->length <= MAX_SHARING_BYTES)
        (void)madvise(block->address, block->length - block->length % page_bytes(), MADV_REMOVE);
    drop(block->slab);
}

void far_slabs_close(far_slabs *slabs)
{
    drop(slabs->current);
}
