/* A driver for tests of the cache. Its registrations remember the first word of each page, as a
 * card would keep the pages themselves, so a stale one shows once the memory has a new stamp. */
#ifndef TESTS_CACHE_FAKE_H
#define TESTS_CACHE_FAKE_H

#include "harness/test.h"
#include "memory/cache.h"

typedef struct fake {
    far_registrar registrar;
    uint64_t most_bytes; /* it answers FAR_ERR_LIMIT beyond these */
    far_status answer;   /* if not FAR_OK, to every pin */
    bool blind;          /* it reads no stamps */
    bool holds_memory;
    void (*pinning)(struct fake *self);
    _Atomic uint64_t asked;
    _Atomic uint64_t pins;
    _Atomic uint64_t live;
    _Atomic uint64_t live_bytes;
} fake;

/* It is closed when the case ends, with nothing left pinned, and the bounds are set back. */
fake *fake_open(bool exclusive);

uint64_t page_bytes(void);

/* Private anonymous pages with a new stamp: at `address`, in place of what is there, or anywhere.
 */
uint8_t *pages_map(void *address, size_t count);
void pages_unmap(void *address, size_t count);
void pages_stamp(void *address, size_t count);

/* Acquires writable host memory, and checks that the registration shows it as it is now. */
far_registration *fake_acquire(fake *self, const void *address, size_t length,
                               far_cache_owner *owner);

/* Acquires and releases. Returns whether that was a hit. */
bool fake_touch(fake *self, const void *address, size_t length, far_cache_owner *owner);

far_cache_info fake_counters(void);

/* Skips the case unless registrations of host memory can outlive their owners. */
void need_userfaultfd(void);

#endif
