/* Memory that is passed between processes as a descriptor. Its size is sealed, so that no other
 * process can make an access to it raise SIGBUS. */
#ifndef FAR_MEMORY_SHARED_H
#define FAR_MEMORY_SHARED_H

#include <farcopy/backend/common.h>

/* Makes and maps zeroed memory. Close the descriptor with far_descriptor_close. */
far_status far_shared_create(const char *name, size_t length, int *descriptor, void **address);

/* Maps another process's memory, after checking that it is sealed and has `length` bytes. */
far_status far_shared_map(int descriptor, size_t length, bool writable, void **address);

/* Ignores null. */
void far_shared_unmap(const void *address, size_t length);

#endif
