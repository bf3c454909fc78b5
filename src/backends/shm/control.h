/* An agent's control page, which shows its open keys and whether it is alive. The agent writes the
 * page, and each connected process maps it read-only. A process that pulls from the agent checks
 * the page before and after each copy, so the agent never has to wait for such a copy. */
#ifndef FAR_SHM_CONTROL_H
#define FAR_SHM_CONTROL_H

#include <farcopy/backend/common.h>
#include <farcopy/backend/region.h>

typedef struct far_control_page {
    uint64_t incarnation;
    /* The page's address in the agent's own process, which the probe for `cma` reads. */
    uint64_t address;

    /* `life` holds a robust mutex that is locked while the agent lives. The kernel marks the
     * mutex's futex word when the process dies, long before it closes the sockets of a large
     * process. `life_word` is 1 + the index of that word, or 0 where the system has no robust
     * mutexes. */
    uint32_t life_word;
    _Alignas(FAR_CACHE_LINE) _Atomic uint32_t life[32];

    /* The open keys, indexed by key slot. A closed slot holds 0. */
    _Alignas(FAR_CACHE_LINE) _Atomic uint64_t keys[FAR_MAX_REGIONS];
} far_control_page;

typedef struct far_own_control {
    far_control_page *page;
    int descriptor;
} far_own_control;

/* These two functions are called on the loop's thread, which lives as long as the agent. */
far_status far_control_create(far_own_control *control, uint64_t incarnation);
void far_control_destroy(far_own_control *control);

static inline void far_control_open_key(far_control_page *page, uint64_t key)
{
    atomic_store_explicit(&page->keys[FAR_KEY_SLOT(key)], key, memory_order_release);
}

/* The fence orders the store before any reuse of the region's memory. It pairs with the fence that
 * a pulling process puts between its copy and its second check of the key. */
static inline void far_control_close_key(far_control_page *page, uint64_t key)
{
    atomic_store_explicit(&page->keys[FAR_KEY_SLOT(key)], 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

static inline bool far_control_has_key(const far_control_page *page, uint64_t key)
{
    return key && atomic_load_explicit(&page->keys[FAR_KEY_SLOT(key)], memory_order_acquire) == key;
}

/* Returns the futex word that shows whether the agent is alive, or null if the page has none. */
const _Atomic uint32_t *far_control_life(const far_control_page *page);

#endif
