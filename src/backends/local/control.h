/* An agent's control page. The agent writes it, and each process that it is connected with maps it
 * to read. A puller looks there before it copies and again afterwards, so an owner never has to
 * wait for one. */
#ifndef FAR_LOCAL_CONTROL_H
#define FAR_LOCAL_CONTROL_H

#include "base/life.h"

typedef struct far_control {
    uint64_t incarnation;
    uint64_t address; /* of this page in its own process: what the probe of `cma` reads */

    /* Holds a robust mutex that is locked while the agent lives. The kernel marks its word when the
     * process dies, long before it closes the sockets of a large one. `life_word` is 1 + that
     * word's index, or 0 where the system has no such mutexes. */
    uint32_t life_word;
    _Alignas(FAR_CACHE_LINE) _Atomic uint32_t life[32];

    _Alignas(FAR_CACHE_LINE) _Atomic uint64_t keys[FAR_MAX_REGIONS]; /* by slot; 0 if closed */
} far_control;

typedef struct far_own_control {
    far_control *page;
    int descriptor;
} far_own_control;

/* Both are called on the thread that lives as long as the agent. */
far_status far_control_create(far_own_control *control, uint64_t incarnation);
void far_control_destroy(far_own_control *control);

static inline void far_control_open_key(far_control *page, uint64_t key)
{
    atomic_store_explicit(&page->keys[FAR_KEY_SLOT(key)], key, memory_order_release);
}

/* The fence keeps whatever reuses the memory behind the store. It pairs with the one that a puller
 * puts between its copy and its second look. */
static inline void far_control_close_key(far_control *page, uint64_t key)
{
    atomic_store_explicit(&page->keys[FAR_KEY_SLOT(key)], 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

static inline bool far_control_has_key(const far_control *page, uint64_t key)
{
    return key && atomic_load_explicit(&page->keys[FAR_KEY_SLOT(key)], memory_order_acquire) == key;
}

/* The word that far_life_goes_on reads, or null. */
const _Atomic uint32_t *far_control_life(const far_control *page);

#endif
