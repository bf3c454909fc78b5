#include "memory/allocation.h"

#include "util/fork.h"

#include <farcopy/backend/shared_memory.h>
#include <farcopy/backend/sync.h>

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

static far_mutex lock = FAR_MUTEX_INIT;
static far_interval *allocations;
static uint64_t last_id;

static void lock_table(void)
{
    far_fork_block();
    far_lock(&lock);
}

static void unlock_table(void)
{
    far_unlock(&lock);
    far_fork_unblock();
}

/* Under the lock. Returns the allocation that holds the byte at `address`, or null. */
static far_allocation *find(uint64_t address)
{
    far_interval *range = far_intervals_next(allocations, far_covering(address, address + 1), NULL);
    return range ? FAR_CONTAINER(range, far_allocation, range) : NULL;
}

far_allocation *far_allocation_acquire(uint64_t address, uint64_t length)
{
    lock_table();
    far_allocation *found = find(address);
    /* A forked child has the mapping, but not the descriptor. */
    if (found && found->fork_epoch == far_fork_epoch &&
        far_within(address - found->view.address, length, found->view.length))
        far_refs_hold(&found->refs);
    else
        found = NULL;
    unlock_table();
    return found;
}

static void destroy(far_allocation *allocation)
{
    if (allocation->fork_epoch == far_fork_epoch)
        far_cache_disown(&allocation->view.pins);
    far_shared_unmap(far_pointer(allocation->view.address), allocation->view.length);
    if (allocation->fork_epoch == far_fork_epoch) {
        /* The pages go back to the system even while a stopped peer has them mapped. */
        (void)fallocate(allocation->view.descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                        (off_t)allocation->view.length);
        far_descriptor_close(allocation->view.descriptor);
    }
    free(allocation);
}

/* The kernel reserves nothing for shared memory, so without this check an impossible size would
 * fail only when the memory is touched. */
static far_status check_length(size_t length)
{
    struct sysinfo system;
    if (length == 0)
        return FAR_FAIL(FAR_ERR_INVALID, "far_memory_allocate: the length is 0");
    if (sysinfo(&system) != 0)
        return far_fail_errno(errno, "sysinfo");
    if (length / system.mem_unit > system.totalram + system.totalswap)
        return FAR_FAIL(FAR_ERR_NO_MEMORY, "%zu bytes are more memory than this host has", length);
    return FAR_OK;
}

far_status far_memory_allocate(size_t length, void **address)
{
    FAR_REQUIRE(address);
    FAR_TRY(check_length(length));
    FAR_TRY(far_fork_prepare());
    far_allocation *allocation = calloc(1, sizeof *allocation);
    if (!allocation)
        return FAR_FAIL_MEMORY("an allocation");
    allocation->fork_epoch = far_fork_epoch;
    allocation->refs = 1;
    allocation->view.length = far_round_up(length, (uint64_t)sysconf(_SC_PAGESIZE));

    void *memory = NULL;
    far_status status = far_shared_create("farcopy-memory", allocation->view.length,
                                          &allocation->view.descriptor, &memory);
    if (status != FAR_OK) {
        free(allocation);
        return status;
    }
    (void)madvise(memory, allocation->view.length, MADV_HUGEPAGE); /* The system may ignore this. */
    allocation->view.address = (uintptr_t)memory;
    allocation->range.start = allocation->view.address;
    allocation->range.end = allocation->view.address + allocation->view.length;
    lock_table();
    allocation->view.id = ++last_id;
    far_intervals_insert(&allocations, &allocation->range);
    unlock_table();
    *address = memory;
    return FAR_OK;
}

static far_status remove_allocation(far_allocation *allocation, void *address)
{
    if (!allocation || allocation->view.address != (uintptr_t)address)
        return FAR_FAIL(FAR_ERR_INVALID, "%p is not what far_memory_allocate returned", address);
    if (allocation->fork_epoch == far_fork_epoch &&
        atomic_load_explicit(&allocation->refs, memory_order_acquire) > 1)
        return FAR_FAIL(FAR_ERR_BUSY, "the memory at %p still holds a registered region", address);
    far_intervals_remove(&allocations, &allocation->range);
    return FAR_OK;
}

far_status far_memory_free(void *address)
{
    FAR_REQUIRE(address);
    lock_table();
    far_allocation *allocation = find((uintptr_t)address);
    far_status status = remove_allocation(allocation, address);
    unlock_table();
    if (status == FAR_OK)
        destroy(allocation);
    return status;
}
