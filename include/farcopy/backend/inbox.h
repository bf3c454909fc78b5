/* Where threads leave work for the holder of a lock, so that they need not wait for it.
 *
 *     far_inbox_put(inbox, item);          do
 *     if (!far_lock_or_mark_pending(lock))             act on far_inbox_take(inbox);
 *         return;                          while (!far_unlock_unless_pending(lock));
 */
#ifndef FARCOPY_BACKEND_INBOX_H
#define FARCOPY_BACKEND_INBOX_H

#include <farcopy/backend/sync.h>

#include <string.h>

typedef struct far_inbox {
    void *_Atomic newest;
    size_t link; /* the offset in each item of a pointer that links them */
} far_inbox;

#define FAR_INBOX_OF(type, member) ((far_inbox){.link = offsetof(type, member)})

/* Adds an item, which another thread owns from then on. Returns whether the inbox was empty. */
static inline bool far_inbox_put(far_inbox *inbox, void *item)
{
    void *newest = atomic_load_explicit(&inbox->newest, memory_order_relaxed);
    do
        memcpy((char *)item + inbox->link, &newest, sizeof newest);
    while (!atomic_compare_exchange_weak(&inbox->newest, &newest, item));
    return !newest;
}

/* Takes all items, and returns the oldest. Each points at the next. */
static inline void *far_inbox_take(far_inbox *inbox)
{
    void *oldest = NULL;
    void *item = atomic_load(&inbox->newest) ? atomic_exchange(&inbox->newest, NULL) : NULL;
    for (void *older; item; oldest = item, item = older) {
        memcpy(&older, (char *)item + inbox->link, sizeof older);
        memcpy((char *)item + inbox->link, &oldest, sizeof oldest);
    }
    return oldest;
}

#endif
