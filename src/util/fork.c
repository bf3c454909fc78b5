#include "util/fork.h"

#include <farcopy/backend/rwlock.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

uint32_t far_fork_epoch;

static far_rwlock barrier = FAR_RWLOCK_INIT; /* fork is its writer */
static _Thread_local unsigned block_depth;

/* A child that kept our sockets would hide its parent's death, so it closes all of these. */
static far_mutex owned_lock = FAR_MUTEX_INIT;
static bool *owned; /* by descriptor */
static size_t owned_size;

static int install_error;

static void before_fork(void)
{
    far_write_lock(&barrier);
}

static void in_parent(void)
{
    far_write_unlock(&barrier);
}

static void in_child(void)
{
    far_fork_epoch++;
    for (size_t descriptor = 0; descriptor < owned_size; descriptor++)
        if (owned[descriptor]) {
            (void)close((int)descriptor);
            owned[descriptor] = false;
        }
    barrier = (far_rwlock)FAR_RWLOCK_INIT; /* the threads that waited for it are gone */
}

static void install(void)
{
    install_error = pthread_atfork(before_fork, in_parent, in_child);
}

far_status far_fork_prepare(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, install);
    return install_error ? far_fail_errno(install_error, "pthread_atfork") : FAR_OK;
}

uint32_t far_fork_count(void)
{
    return far_fork_epoch;
}

void far_fork_block(void)
{
    if (block_depth++ == 0)
        far_read_lock(&barrier);
}

void far_fork_unblock(void)
{
    if (--block_depth == 0)
        far_read_unlock(&barrier);
}

static bool record(size_t descriptor)
{
    if (descriptor >= owned_size) {
        size_t size = 2 * descriptor + 256;
        bool *grown = realloc(owned, size);
        if (!grown)
            return false;
        memset(grown + owned_size, 0, size - owned_size);
        owned = grown;
        owned_size = size;
    }
    owned[descriptor] = true;
    return true;
}

int far_descriptor_adopt(int descriptor)
{
    if (descriptor >= 0) {
        far_lock(&owned_lock);
        bool recorded = record((size_t)descriptor);
        far_unlock(&owned_lock);
        if (!recorded) {
            (void)close(descriptor);
            descriptor = -1;
            errno = ENOMEM;
        }
    }
    far_fork_unblock();
    return descriptor;
}

void far_descriptor_abandon(int descriptor)
{
    far_fork_block();
    far_lock(&owned_lock);
    if ((size_t)descriptor < owned_size)
        owned[descriptor] = false;
    far_unlock(&owned_lock);
    far_fork_unblock();
}

void far_descriptor_close(int descriptor)
{
    if (descriptor < 0)
        return;
    int saved_errno = errno;
    far_fork_block();
    far_descriptor_abandon(descriptor);
    (void)close(descriptor); /* Linux frees the descriptor even when this fails */
    far_fork_unblock();
    errno = saved_errno;
}
