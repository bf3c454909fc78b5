/* The probes use futex operations. These make the kernel touch one word, and fail with EFAULT where
 * a direct access would raise SIGSEGV. */
#include "memory/host.h"

#include <errno.h>
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static uint64_t word_at(uint64_t address)
{
    return address & ~(uint64_t)(sizeof(uint32_t) - 1);
}

/* The futex call compares the word, and then requeues none of its waiters. */
static bool can_read(uint64_t address)
{
    uint32_t idle = 0;
    return syscall(SYS_futex, word_at(address), FUTEX_CMP_REQUEUE_PRIVATE, 0, NULL, &idle, 0) >=
               0 ||
           errno != EFAULT;
}

/* The futex call atomically adds 0 to the word. It compares the word with a value that futexes do
 * not wait on. */
static bool can_write(uint64_t address)
{
    uint32_t idle = 0;
    return syscall(SYS_futex, &idle, FUTEX_WAKE_OP_PRIVATE, 0, NULL, word_at(address),
                   FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0x89d)) >= 0 ||
           errno != EFAULT;
}

far_status far_host_probe(uint64_t address, uint64_t length, bool *writable)
{
    uint64_t last = address + length - 1;
    uint64_t page = address & ~((uint64_t)sysconf(_SC_PAGESIZE) - 1);
    if (msync(far_pointer(page), last + 1 - page, MS_ASYNC) != 0 && errno == ENOMEM)
        return FAR_FAIL(FAR_ERR_RANGE, "the %" PRIu64 " bytes at 0x%" PRIx64 " are not all mapped",
                        length, address);
    *writable = can_write(address) && can_write(last);
    if (!*writable && !(can_read(address) && can_read(last)))
        return FAR_FAIL(FAR_ERR_PERMISSION, "the %" PRIu64 " bytes at 0x%" PRIx64 " cannot be read",
                        length, address);
    return FAR_OK;
}

struct mapping {
    uint64_t start;
    uint64_t end;
    uint64_t inode; /* Shared anonymous memory has an inode too. */
    bool writable;  /* and readable */
};

/* Uses PROCMAP_QUERY of Linux 6.11, which avoids reading the whole list of mappings. */
static bool query_mapping(FILE *maps, uint64_t address, struct mapping *mapping)
{
    struct {
        uint64_t size, flags, address, start, end, permissions, page_size, offset, inode, names[4];
    } query = {.size = sizeof query, .address = address};
    if (ioctl(fileno(maps), _IOWR('f', 17, query), &query) != 0)
        return false;
    *mapping = (struct mapping){query.start, query.end, query.inode, (query.permissions & 3) == 3};
    return true;
}

/* Reads on to the first mapping that ends above `address`. A line is "start-end permissions offset
 * device inode name". */
static bool read_mapping(FILE *maps, uint64_t address, struct mapping *mapping)
{
    char *line = NULL;
    size_t capacity = 0;
    bool found = false;
    while (!found && getline(&line, &capacity, maps) > 0) {
        char *field = line;
        mapping->start = strtoull(field, &field, 16);
        mapping->end = strtoull(field + 1, &field, 16);
        mapping->writable = strncmp(field, " rw", 3) == 0;
        for (int i = 0; field && i < 3; i++)
            field = strchr(field + 1, ' ');
        mapping->inode = field ? strtoull(field, NULL, 10) : UINT64_MAX;
        found = mapping->end > address;
    }
    free(line);
    return found;
}

far_host_span far_host_span_around(uint64_t address)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return (far_host_span){0};
    struct mapping mapping;
    bool found = query_mapping(maps, address, &mapping) || read_mapping(maps, address, &mapping);
    (void)fclose(maps);
    if (!found || !mapping.writable || mapping.inode != 0)
        return (far_host_span){0};
    return (far_host_span){mapping.start, mapping.end - mapping.start};
}

bool far_host_is_private(uint64_t start, uint64_t end)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return false;
    struct mapping mapping;
    while (start < end &&
           (query_mapping(maps, start, &mapping) || read_mapping(maps, start, &mapping)) &&
           mapping.start <= start && mapping.inode == 0)
        start = mapping.end;
    (void)fclose(maps);
    return start >= end;
}
