#include "base/pool.h"

#include "base/clock.h"
#include "base/loop.h"
#include "base/sync.h"

#include <stdlib.h>

/* A thread that is woken onto an idle processor starts sooner than this. */
#define LATE (50 * FAR_MICROSECOND)

struct hand {
    far_pool *pool;
    pthread_t thread;
    _Atomic uint32_t called; /* the futex word that the thread sleeps on */
    int callers_processor;   /* -1 if the waker is a loop, which is about to sleep */
    struct hand *next_asleep;
};

struct far_pool {
    far_mutex lock;
    far_task *first;
    far_task **end;
    bool stopping;
    struct hand *asleep;
    struct hand *expected; /* the thread last woken, until it runs */

    /* Written under the lock. */
    _Atomic uint64_t expected_by; /* 0 if no thread is waking */
    _Atomic int backlog;          /* queued tasks less free threads */

    unsigned count;
    struct hand hands[];
};

static void add_backlog(far_pool *pool, int change)
{
    int backlog = atomic_load_explicit(&pool->backlog, memory_order_relaxed);
    atomic_store_explicit(&pool->backlog, backlog + change, memory_order_relaxed);
}

bool far_pool_crowded(far_pool *pool)
{
    return atomic_load_explicit(&pool->backlog, memory_order_relaxed) > 0;
}

/* Records which thread is waking, or that none is. The caller holds the lock. */
static void expect(far_pool *pool, struct hand *hand)
{
    pool->expected = hand;
    atomic_store_explicit(&pool->expected_by, hand ? far_now() + LATE : 0, memory_order_relaxed);
}

/* Takes a sleeping thread off the list, or returns null. The caller holds the lock, and then wakes
 * the thread. */
static struct hand *call_one(far_pool *pool)
{
    struct hand *hand = pool->asleep;
    if (hand) {
        pool->asleep = hand->next_asleep;
        hand->callers_processor = far_loop_current() ? -1 : sched_getcpu();
        atomic_store_explicit(&hand->called, 1, memory_order_relaxed);
        expect(pool, hand);
    }
    return hand;
}

void far_pool_spread(far_pool *pool)
{
    uint64_t expected_by = atomic_load_explicit(&pool->expected_by, memory_order_relaxed);
    if (!expected_by || far_now() < expected_by || !far_try_lock(&pool->lock))
        return;
    if (pool->expected) /* that thread cannot exit without the lock */
        far_thread_move_away(pool->expected->thread);
    expect(pool, NULL);
    far_unlock(&pool->lock);
}

bool far_pool_schedule(far_pool *pool, far_task *task)
{
    far_lock(&pool->lock);
    bool fresh = !task->queued;
    struct hand *called = fresh ? call_one(pool) : NULL;
    if (fresh) {
        task->queued = true;
        task->next = NULL;
        *pool->end = task;
        pool->end = &task->next;
        add_backlog(pool, 1);
    }
    far_unlock(&pool->lock);
    if (called)
        far_futex_wake(&called->called, 1);
    return fresh;
}

/* Called with the lock, and returns with it. A thread that is woken on its waker's processor has
 * displaced the waker, perhaps in the midst of a post. */
static void sleep_until_called(far_pool *pool, struct hand *self)
{
    atomic_store_explicit(&self->called, 0, memory_order_relaxed);
    self->next_asleep = pool->asleep;
    pool->asleep = self;
    far_unlock(&pool->lock);
    while (!atomic_load_explicit(&self->called, memory_order_relaxed))
        far_futex_wait(&self->called, 0, FAR_FOREVER);
    far_lock(&pool->lock);
    if (pool->expected == self)
        expect(pool, NULL);
    if (self->callers_processor == sched_getcpu()) {
        far_unlock(&pool->lock);
        far_thread_move_away(pthread_self());
        far_lock(&pool->lock);
    }
}

static void *serve(void *argument)
{
    struct hand *self = argument;
    far_pool *pool = self->pool;
    far_lock(&pool->lock);
    while (pool->first || !pool->stopping) {
        far_task *task = pool->first;
        if (!task) {
            sleep_until_called(pool, self);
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

far_status far_pool_create(const char *name, unsigned threads, const cpu_set_t *cpus,
                           far_pool **pool)
{
    far_pool *made = calloc(1, sizeof *made + threads * sizeof made->hands[0]);
    if (!made)
        return FAR_FAIL_MEMORY("a thread pool");
    far_mutex_init(&made->lock);
    made->end = &made->first;
    made->backlog = -(int)threads;
    for (; made->count < threads; made->count++) {
        struct hand *hand = &made->hands[made->count];
        hand->pool = made;
        far_status status = far_thread_start(&hand->thread, name, cpus, serve, hand);
        if (status != FAR_OK) {
            far_pool_destroy(made);
            return status;
        }
    }
    *pool = made;
    return FAR_OK;
}

void far_pool_destroy(far_pool *pool)
{
    far_lock(&pool->lock);
    pool->stopping = true;
    for (struct hand *hand; (hand = call_one(pool));)
        far_futex_wake(&hand->called, 1);
    far_unlock(&pool->lock);
    for (unsigned i = 0; i < pool->count; i++)
        (void)pthread_join(pool->hands[i].thread, NULL);
    free(pool);
}
