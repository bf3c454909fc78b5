#include "backends/shm/control.h"

#include <farcopy/backend/fork.h>
#include <farcopy/backend/shared_memory.h>

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

_Static_assert(sizeof(pthread_mutex_t) <= sizeof((far_control_page *)0)->life,
               "the mutex must fit");

static pthread_mutex_t *mutex_of(far_control_page *page)
{
    return (pthread_mutex_t *)(void *)page->life;
}

static bool lock_robustly(pthread_mutex_t *mutex)
{
    pthread_mutexattr_t attributes;
    if (pthread_mutexattr_init(&attributes) != 0)
        return false;
    bool locked = pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST) == 0 &&
                  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED) == 0 &&
                  pthread_mutex_init(mutex, &attributes) == 0 && pthread_mutex_lock(mutex) == 0;
    (void)pthread_mutexattr_destroy(&attributes);
    return locked;
}

/* Locks the robust mutex and finds its futex word. The kernel specifies that the word holds the
 * locking thread's id, but its place in the mutex is up to the C library. */
static void publish_liveness(far_control_page *page)
{
    if (!lock_robustly(mutex_of(page)))
        return;
    uint32_t thread = (uint32_t)syscall(SYS_gettid);
    for (uint32_t i = 0; i < FAR_COUNT(page->life) && !page->life_word; i++)
        if (atomic_load(&page->life[i]) == thread)
            page->life_word = i + 1;
    if (!page->life_word)
        (void)pthread_mutex_unlock(mutex_of(page));
}

far_status far_control_create(far_own_control *control, uint64_t incarnation)
{
    void *page = NULL;
    FAR_TRY(far_shared_create("farcopy-control", sizeof(far_control_page), &control->descriptor,
                              &page));
    control->page = page;
    control->page->incarnation = incarnation;
    control->page->address = (uintptr_t)page;
    publish_liveness(page);
    return FAR_OK;
}

void far_control_destroy(far_own_control *control)
{
    if (!control->page)
        return;
    if (control->page->life_word) {
        (void)pthread_mutex_unlock(mutex_of(control->page));
        (void)pthread_mutex_destroy(mutex_of(control->page));
    }
    far_shared_unmap(control->page, sizeof(far_control_page));
    far_descriptor_close(control->descriptor);
}

const _Atomic uint32_t *far_control_life(const far_control_page *page)
{
    uint32_t word = page->life_word;
    return word && word <= FAR_COUNT(page->life) ? &page->life[word - 1] : NULL;
}
