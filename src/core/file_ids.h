/* The ids by which blocks name an agent's files.
 *
 * An id that farcopy chooses never names a second file. A descriptor's number is no such id, since
 * the program may close the descriptor and get the number again. It stands for an id only while
 * all regions that were registered through that number are of one file. */
#ifndef FAR_CORE_FILE_IDS_H
#define FAR_CORE_FILE_IDS_H

#include <farcopy/backend/dlist.h>

/* What a file region owns. Set the first four fields. */
typedef struct far_file_entry {
    far_agent *agent;
    struct far_file *file; /* one for each set of flags that the inode is open with */
    uint64_t device;
    uint64_t inode;

    uint64_t id;
    struct far_file_number *number; /* null unless the region affects what a number means */
    far_dlist node;
} far_file_entry;

/* Gives the entry its id. `chosen` is the caller's choice or null, and `descriptor` the caller's or
 * -1. */
far_status far_file_id_assign(far_file_entry *entry, const uint64_t *chosen, int descriptor);

/* Undoes far_file_id_assign, even one that has failed. */
void far_file_id_withdraw(far_file_entry *entry);

/* Under the lock of the agent's regions: turns what a block has in its `file` into an id. Returns
 * false for a descriptor's number that could mean several files. */
bool far_file_id_resolve(const far_agent *agent, uint64_t *file);

#endif
