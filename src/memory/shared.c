
#include <farcopy/backend/fork.h>
#include <farcopy/backend/shared_memory.h>

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static far_status map(int descriptor, size_t length, bool writable, void **address)
{
    void *mapped =
        mmap(NULL, length, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, descriptor, 0);
    if (mapped == MAP_FAILED)
        return far_fail_errno(errno, "cannot map %zu bytes of shared memory", length);
    *address = mapped;
    return FAR_OK;
}

far_status far_shared_create(const char *name, size_t length, int *descriptor, void **address)
{
    int made = FAR_OWN(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (made < 0)
        return far_fail_errno(errno, "memfd_create");
    far_status status;
    if (ftruncate(made, (off_t)length) != 0 ||
        fcntl(made, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        status = far_fail_errno(errno, "cannot make %zu bytes of shared memory", length);
    else
        status = map(made, length, true, address);
    if (status != FAR_OK) {
        far_descriptor_close(made);
        return status;
    }
    *descriptor = made;
    return FAR_OK;
}

far_status far_shared_map(int descriptor, size_t length, bool writable, void **address)
{
    struct stat file;
    int seals = fcntl(descriptor, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(descriptor, &file) != 0 ||
        (uint64_t)file.st_size < length)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the peer's shared memory is not sealed at %zu bytes",
                        length);

    /* A forked child has no use for the mapping, and would keep the peer's memory alive. */
    far_fork_block();
    far_status status = map(descriptor, length, writable, address);
    if (status == FAR_OK)
        (void)madvise(*address, length, MADV_DONTFORK);
    far_fork_unblock();
    return status;
}

void far_shared_unmap(const void *address, size_t length)
{
    if (address)
        (void)munmap((void *)address, length); /* Unmapping a whole mapping cannot fail. */
}
