/* The names that an agent has revoked, in bounded memory. The caller takes a lock.
 *
 * The latest bans are kept exactly. An older one leaves only a few bits in a Bloom filter, and a
 * name that the filter holds needs metadata that is newer than all such bans. So a revoked agent
 * never gets back in with old metadata, while another may rarely be asked for new metadata too. */
#ifndef FAR_CORE_BANS_H
#define FAR_CORE_BANS_H

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/hash_table.h>

#include "util/intervals.h"

#define FAR_EXACT_BANS 1024

typedef struct far_bans {
    far_interval *by_name;
    far_dlist by_age; /* oldest first */
    size_t count;
    uint64_t *filter;      /* null until the first ban goes there */
    uint64_t filter_epoch; /* of the newest ban in the filter */
} far_bans;

void far_bans_init(far_bans *bans);
void far_bans_free(far_bans *bans);

/* Each call must pass a higher metadata epoch than the one before. */
far_status far_bans_add(far_bans *bans, const char *name, uint64_t metadata_epoch);

/* Returns the lowest metadata epoch with which an agent of this name may connect. */
uint64_t far_bans_least_epoch(const far_bans *bans, const char *name);

/* Bans and sessions are both indexed by name, in an interval set whose points are the names'
 * hashes. */
static inline void far_name_index_insert(far_interval **root, far_interval *node, const char *name)
{
    uint64_t hash = far_hash_text(name);
    *node = (far_interval){.start = hash, .end = hash};
    far_intervals_insert(root, node);
}

static inline far_interval_query far_name_index_query(const char *name)
{
    uint64_t hash = far_hash_text(name);
    return far_covering(hash, hash);
}

#endif
