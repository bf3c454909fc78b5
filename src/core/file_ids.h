/* The ids by which blocks name an agent's files.
 *
 * An id that farcopy chooses never names a second file. A descriptor's number is no such id, since
 * the program may close the descriptor and get the number again. It stands for an id only while
 * all regions that were registered through that number are of one file. */
#ifndef FAR_CORE_FILE_IDS_H
#define FAR_CORE_FILE_IDS_H

#include <farcopy/backend/common.h>

/* Releases what a region in storage has owned. `owned` itself is freed with the region. */
void far_storage_release(void *owned);

/* Whether the regions that own these are of one file or object. They may be closed. */
bool far_storage_is_same(const void *owned, const void *other);

/* Under the lock of the agent's regions: turns what a block has in its `file` into an id. Returns
 * false for a descriptor's number that could mean several files. */
bool far_file_id_resolve(const far_agent *agent, uint64_t *file);

#endif
