#include "base/pool.h"

#include "base/sync.h"

#include <stdlib.h>

struct far_pool {
    far_mutex lock;
    far_task *first;
    far_task **end;
    bool stopping;
    unsigned sleeping;
    _Atomic uint32_t wakes; /* the word that threads sleep on */
    _Atomic int backlog;    /* queued tasks less free threads; written under the lock */
    unsigned count;
    pthread_t threads[];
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

bool far_pool_schedule(far_pool *pool, far_task *task)
{
    far_lock(&pool->lock);
    bool fresh = !task->queued;
    bool wake = fresh && pool->sleeping > 0;
    if (fresh) {
        task->queued = true;
        task->next = NULL;
        *pool->end = task;
        pool->end = &task->next;
        add_backlog(pool, 1);
    }
    if (wake)
        atomic_fetch_add_explicit(&pool->wakes, 1, memory_order_relaxed);
    far_unlock(&pool->lock);
    if (wake)
        far_futex_wake(&pool->wakes, 1);
    return fresh;
}

static void *serve(void *argument)
{
    far_pool *pool = argument;
    far_lock(&pool->lock);
    while (pool->first || !pool->stopping) {
        far_task *task = pool->first;
        if (!task) {
            uint32_t wakes = atomic_load_explicit(&pool->wakes, memory_order_relaxed);
            pool->sleeping++;
            far_unlock(&pool->lock);
            far_futex_wait(&pool->wakes, wakes, FAR_FOREVER);
            far_lock(&pool->lock);
            pool->sleeping--;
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
    far_pool *made = calloc(1, sizeof *made + threads * sizeof made->threads[0]);
    if (!made)
        return FAR_FAIL_MEMORY("a thread pool");
    far_mutex_init(&made->lock);
    made->end = &made->first;
    made->backlog = -(int)threads;
    for (; made->count < threads; made->count++) {
        far_status status = far_thread_start(&made->threads[made->count], name, cpus, serve, made);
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
    atomic_fetch_add_explicit(&pool->wakes, 1, memory_order_relaxed);
    far_unlock(&pool->lock);
    far_futex_wake(&pool->wakes, INT32_MAX);
    for (unsigned i = 0; i < pool->count; i++)
        (void)pthread_join(pool->threads[i], NULL);
    free(pool);
}
