#include "core/bans.h"

#include <stdlib.h>
#include <string.h>

/* The filter takes 256 KiB. It mistakes one name in a million for a banned one when it holds
 * 17,000, and one in a thousand when it holds 100,000. */
enum { FILTER_BITS = 1 << 21, BITS_PER_NAME = 4 };

/* Agents of this name need at least this metadata epoch. */
struct ban {
    far_interval node;
    far_dlist age;
    uint64_t metadata_epoch;
    char name[];
};

void far_bans_init(far_bans *bans)
{
    far_dlist_init(&bans->by_age);
}

void far_bans_free(far_bans *bans)
{
    FAR_DLIST_EACH (node, &bans->by_age)
        free(FAR_CONTAINER(node, struct ban, age));
    free(bans->filter);
}

static struct ban *find(const far_bans *bans, const char *name)
{
    FAR_INTERVALS_EACH (node, bans->by_name, far_name_index_query(name)) {
        struct ban *ban = FAR_CONTAINER(node, struct ban, node);
        if (strcmp(ban->name, name) == 0)
            return ban;
    }
    return NULL;
}

static uint64_t bit_of(uint64_t hash, unsigned which)
{
    return far_hash_number(far_hash_number(hash) + which) % FILTER_BITS;
}

static far_status move_oldest_to_filter(far_bans *bans)
{
    if (!bans->filter && !(bans->filter = calloc(FILTER_BITS / 64, sizeof *bans->filter)))
        return FAR_FAIL_MEMORY("a revocation");
    struct ban *oldest = FAR_CONTAINER(far_dlist_pop(&bans->by_age), struct ban, age);
    for (unsigned which = 0; which < BITS_PER_NAME; which++) {
        uint64_t bit = bit_of(oldest->node.start, which);
        bans->filter[bit / 64] |= UINT64_C(1) << bit % 64;
    }
    bans->filter_epoch = oldest->metadata_epoch;
    far_intervals_remove(&bans->by_name, &oldest->node);
    bans->count--;
    free(oldest);
    return FAR_OK;
}

far_status far_bans_add(far_bans *bans, const char *name, uint64_t metadata_epoch)
{
    struct ban *ban = find(bans, name);
    if (ban) {
        far_dlist_remove(&ban->age);
    } else {
        if (bans->count == FAR_EXACT_BANS)
            FAR_TRY(move_oldest_to_filter(bans));
        size_t name_size = strlen(name) + 1;
        if (!(ban = malloc(sizeof *ban + name_size)))
            return FAR_FAIL_MEMORY("a revocation");
        memcpy(ban->name, name, name_size);
        far_name_index_insert(&bans->by_name, &ban->node, name);
        bans->count++;
    }
    ban->metadata_epoch = metadata_epoch;
    far_dlist_append(&bans->by_age, &ban->age);
    return FAR_OK;
}

uint64_t far_bans_least_epoch(const far_bans *bans, const char *name)
{
    const struct ban *ban = find(bans, name);
    if (ban)
        return ban->metadata_epoch;
    if (!bans->filter)
        return 0;
    uint64_t hash = far_hash_text(name);
    for (unsigned which = 0; which < BITS_PER_NAME; which++) {
        uint64_t bit = bit_of(hash, which);
        if (!(bans->filter[bit / 64] >> bit % 64 & 1))
            return 0;
    }
    return bans->filter_epoch;
}
