#include "base/sync.h"

#include "base/clock.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void far_futex_wait(_Atomic uint32_t *word, uint32_t expected, uint64_t until)
{
    struct timespec limit = far_timespec(until);
    (void)syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, expected,
                  until == FAR_FOREVER ? NULL : &limit, NULL, FUTEX_BITSET_MATCH_ANY);
}

void far_futex_wake(_Atomic uint32_t *word, int threads)
{
    (void)syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, threads, NULL, NULL, 0);
}

void far_mutex_init(far_mutex *mutex)
{
    *mutex = (far_mutex)FAR_MUTEX_INIT;
}

void far_gate_drain(far_gate *gate)
{
    uint32_t seen;
    while ((seen = atomic_load_explicit(gate, memory_order_acquire)) != FAR_GATE_CLOSED)
        far_futex_wait(gate, seen, FAR_FOREVER);
}
