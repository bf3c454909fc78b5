/* The directory, which lives in the publisher of rank 0 and under its lock. It collects the ranks'
 * layouts and exports, offers complete versions, chains subscribers into relays, and tells a rank
 * that retracts when the pulls have ended.
 *
 * A wrong byte never depends on it: what it says only spares readers an error. */
#ifndef FAR_WEIGHTS_DIRECTORY_H
#define FAR_WEIGHTS_DIRECTORY_H

#include "weights/member.h"

typedef struct far_directory far_directory;

/* Listens at the member's address, sets its port, and has the member join. `*directory` is null or
 * is to be destroyed, even after a failure. */
far_status far_directory_create(far_member *member, uint32_t ranks, far_directory **directory);

/* Comes after the member's thread has stopped, and before its agent is destroyed. */
void far_directory_destroy(far_directory *directory);

void far_directory_receive(far_directory *directory, uint64_t sender, far_message_type type,
                           far_reader *fields);
void far_directory_tick(far_directory *directory);

#endif
