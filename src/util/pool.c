#include "util/pool.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/loop.h>
#include <farcopy/backend/sync.h>

#include <stdlib.h>

/* A thread that is woken onto an idle processor starts sooner than this. */
#define WAKE_TIMEOUT (50 * FAR_MICROSECOND)

struct pool_thread {
    far_pool *pool;
    pthread_t thread;
    _Atomic uint32_t woken; /* the futex word that the thread sleeps on */
    int waker_processor;    /* -1 if the waker is a loop, which is about to sleep */
    struct pool_thread *next_asleep;
    struct pool_thread *next;
};

struct far_pool {
    far_mutex lock;
    far_task *first;
    far_task **end;
    bool stopping;
    struct pool_thread *asleep;
    struct pool_thread *waking; /* the thread last woken, until it runs */

    /* Written under the lock. */
    _Atomic uint64_t waking_deadline; /* 0 if no thread is waking */
    _Atomic int backlog;              /* queued tasks less free threads */
    struct pool_thread *threads;

    const char *name;
    cpu_set_t cpus;
};

static void add_backlog(far_pool *pool, int change)
{
    int backlog = atomic_load_explicit(&pool->backlog, memory_order_relaxed);
    atomic_store_explicit(&pool->backlog, backlog + change, memory_order_relaxed);
}

bool far_pool_has_backlog(far_pool *pool)
{
    return atomic_load_explicit(&pool->backlog, memory_order_relaxed) > 0;
}

/* Records which thread is waking, or that none is. The caller holds the lock. */
static void set_waking(far_pool *pool, struct pool_thread *pool_thread)
{
    pool->waking = pool_thread;
    atomic_store_explicit(&pool->waking_deadline, pool_thread ? far_now() + WAKE_TIMEOUT : 0,
                          memory_order_relaxed);
}

/* Takes a sleeping thread off the list, or returns null. The caller holds the lock, and then wakes
 * the thread. */
static struct pool_thread *pop_sleeper(far_pool *pool)
{
    struct pool_thread *pool_thread = pool->asleep;
    if (pool_thread) {
        pool->asleep = pool_thread->next_asleep;
        pool_thread->waker_processor = far_loop_current() ? -1 : sched_getcpu();
        atomic_store_explicit(&pool_thread->woken, 1, memory_order_relaxed);
        set_waking(pool, pool_thread);
    }
    return pool_thread;
}

void far_pool_migrate_late_thread(far_pool *pool)
{
    uint64_t waking_deadline = atomic_load_explicit(&pool->waking_deadline, memory_order_relaxed);
    if (!waking_deadline || far_now() < waking_deadline || !far_try_lock(&pool->lock))
        return;
    if (pool->waking) /* that thread cannot exit without the lock */
        far_thread_move_away(pool->waking->thread);
    set_waking(pool, NULL);
    far_unlock(&pool->lock);
}

static bool schedule_and_unlock(far_pool *pool, far_task *task)
{
    bool fresh = !task->queued;
    struct pool_thread *woken = fresh ? pop_sleeper(pool) : NULL;
    if (fresh) {
        task->queued = true;
        task->next = NULL;
        *pool->end = task;
        pool->end = &task->next;
        add_backlog(pool, 1);
    }
    far_unlock(&pool->lock);
    if (woken)
        far_futex_wake(&woken->woken, 1);
    return fresh;
}

bool far_pool_schedule(far_pool *pool, far_task *task)
{
    far_lock(&pool->lock);
    return schedule_and_unlock(pool, task);
}

/* Called with the lock, and returns with it. A thread that is woken on its waker's processor has
 * displaced the waker, perhaps in the midst of a post. */
static void sleep_until_woken(far_pool *pool, struct pool_thread *self)
{
    atomic_store_explicit(&self->woken, 0, memory_order_relaxed);
    self->next_asleep = pool->asleep;
    pool->asleep = self;
    far_unlock(&pool->lock);
    while (!atomic_load_explicit(&self->woken, memory_order_relaxed))
        far_futex_wait(&self->woken, 0, FAR_FOREVER);
    far_lock(&pool->lock);
    if (pool->waking == self)
        set_waking(pool, NULL);
    if (self->waker_processor == sched_getcpu()) {
        far_unlock(&pool->lock);
        far_thread_move_away(pthread_self());
        far_lock(&pool->lock);
    }
}

static void *run_thread(void *argument)
{
    struct pool_thread *self = argument;
    far_pool *pool = self->pool;
    far_lock(&pool->lock);
    while (pool->first || !pool->stopping) {
        far_task *task = pool->first;
        if (!task) {
            sleep_until_woken(pool, self);
            continue;
        }
        pool->first = task->next;
        if (!pool->first)
            pool->end = &pool->first;
        task->queued = false;
        far_unlock(&pool->lock);
        task->run(task);
        far_lock(&pool->lock);
        add_backlog(pool, -1);
    }
    far_unlock(&pool->lock);
    return NULL;
}

/* The caller holds the lock. */
static far_status add_thread(far_pool *pool)
{
    struct pool_thread *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a thread");
    made->pool = pool;
    far_status status = far_thread_start(&made->thread, pool->name, &pool->cpus, run_thread, made);
    if (status != FAR_OK) {
        free(made);
        return status;
    }
    made->next = pool->threads;
    pool->threads = made;
    add_backlog(pool, -1);
    return FAR_OK;
}

bool far_pool_start_at_once(far_pool *pool, far_task *task)
{
    far_lock(&pool->lock);
    if (pool->backlog < 0 || add_thread(pool) == FAR_OK)
        return schedule_and_unlock(pool, task);
    far_unlock(&pool->lock);
    return false;
}

far_status far_pool_create(const char *name, unsigned threads, const cpu_set_t *cpus,
                           far_pool **pool)
{
    far_pool *made = malloc(sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a thread pool");
    *made = (far_pool){.end = &made->first, .name = name, .cpus = *cpus};
    far_status status = FAR_OK;
    far_lock(&made->lock);
    for (unsigned i = 0; i < threads && status == FAR_OK; i++)
        status = add_thread(made);
    far_unlock(&made->lock);
    if (status == FAR_OK)
        *pool = made;
    else
        far_pool_destroy(made);
    return status;
}

void far_pool_destroy(far_pool *pool)
{
    far_lock(&pool->lock);
    pool->stopping = true;
    for (struct pool_thread *pool_thread; (pool_thread = pop_sleeper(pool));)
        far_futex_wake(&pool_thread->woken, 1);
    far_unlock(&pool->lock);
    for (struct pool_thread *each = pool->threads, *next; each; each = next) {
        next = each->next;
        (void)pthread_join(each->thread, NULL);
        free(each);
    }
    free(pool);
}
