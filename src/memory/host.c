/* A futex operation makes the kernel touch one word for us, and answers EFAULT where we would have
 * been sent SIGSEGV. */
#include "memory/host.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static uint64_t word_at(uint64_t address)
{
    return address & ~(uint64_t)(sizeof(uint32_t) - 1);
}

/* Compares the word, and then moves none of its waiters. */
static bool can_read(uint64_t address)
{
    uint32_t idle = 0;
    return syscall(SYS_futex, word_at(address), FUTEX_CMP_REQUEUE_PRIVATE, 0, NULL, &idle, 0) >=
               0 ||
           errno != EFAULT;
}

/* Atomically adds 0 to the word. The comparison is for a value that futexes do not wait on. */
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
