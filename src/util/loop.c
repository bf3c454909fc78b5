
#include "util/thread.h"
#include "util/timer_heap.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/fork.h>
#include <farcopy/backend/loop.h>
#include <farcopy/backend/sync.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

enum { EVENTS = 64 };

/* A loop may poll on the processor that its requester needs, and then each request comes just after
 * it has given up. After so many such requests in a row it moves, but no more often than this. */
enum { LATE_REQUESTS = 4 };
#define MOVE_PERIOD (5 * FAR_MILLISECOND)

struct far_loop {
    pthread_t thread;
    int epoll;
    far_watch timer; /* expires when the first task is due; it is also how the loop is woken */

    far_mutex lock;
    far_timer_heap tasks;
    uint64_t armed; /* when the timer expires; 0 while the loop is running tasks */

    /* Only the loop's own thread uses the fields below. */
    bool stopping;
    /* The loop has deferred a task without delay, and arms no timer for that task. */
    bool busy;
    uint64_t awake_until;
    uint64_t gave_up_at; /* when it last stopped polling */
    unsigned late_requests;
    uint64_t moved_at;
    struct epoll_event events[EVENTS];
    int event_count;
};

static _Thread_local const far_loop *current;

static void arm(far_loop *loop, uint64_t due)
{
    struct itimerspec setting = {0};
    if (due != FAR_FOREVER)
        setting.it_value = far_timespec(due);
    loop->armed = due;
    /* Cannot fail. */
    (void)timerfd_settime(loop->timer.descriptor, TFD_TIMER_ABSTIME, &setting, NULL);
}

bool far_loop_defer(far_loop *loop, far_task *task, uint64_t delay)
{
    uint64_t due = far_after(far_now(), delay);
    far_lock(&loop->lock);
    bool fresh = !task->queued;
    if (!fresh) {
        due = far_min(due, task->due);
        far_timer_heap_remove(&loop->tasks, task);
    }
    far_timer_heap_add(&loop->tasks, task, due);
    if (delay == 0 && current == loop)
        loop->busy = true;
    else if (due < loop->armed)
        arm(loop, due);
    far_unlock(&loop->lock);
    return fresh;
}

bool far_loop_cancel(far_loop *loop, far_task *task)
{
    far_lock(&loop->lock);
    bool queued = task->queued;
    if (queued)
        far_timer_heap_remove(&loop->tasks, task);
    far_unlock(&loop->lock);
    return queued;
}

/* A task that a running task defers waits for the next round, so that descriptors are served
 * too. */
static void run_due_tasks(far_loop *loop, bool expired)
{
    uint64_t now = far_now();
    far_lock(&loop->lock);
    uint64_t armed = loop->armed;
    loop->armed = 0;
    loop->busy = false;
    while (loop->tasks.first && loop->tasks.first->due <= now) {
        far_task *task = loop->tasks.first;
        far_timer_heap_remove(&loop->tasks, task);
        far_unlock(&loop->lock);
        task->run(task);
        far_lock(&loop->lock);
    }
    uint64_t due = loop->tasks.first && !loop->busy ? loop->tasks.first->due : FAR_FOREVER;
    if (expired || due < armed)
        arm(loop, due); /* also clears the expiry */
    else
        loop->armed = armed;
    far_unlock(&loop->lock);
}

static void on_timer(far_watch *timer, uint32_t events)
{
    (void)events;
    run_due_tasks(FAR_CONTAINER(timer, far_loop, timer), true);
}

struct call {
    far_task task;
    void (*function)(void *);
    void *argument;
    _Atomic uint32_t done;
};

static void run_call(far_task *task)
{
    struct call *call = FAR_CONTAINER(task, struct call, task);
    call->function(call->argument);
    atomic_store_explicit(&call->done, 1, memory_order_release);
    far_futex_wake(&call->done, 1);
}

void far_loop_call(far_loop *loop, void (*function)(void *), void *argument)
{
    if (current == loop) {
        function(argument);
        return;
    }
    struct call call = {.task.run = run_call, .function = function, .argument = argument};
    far_loop_defer(loop, &call.task, 0);
    while (!atomic_load_explicit(&call.done, memory_order_acquire))
        far_futex_wait(&call.done, 0, FAR_FOREVER);
}

const far_loop *far_loop_current(void)
{
    return current;
}

far_status far_loop_watch(far_loop *loop, far_watch *watch, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = watch};
    if (epoll_ctl(loop->epoll, EPOLL_CTL_MOD, watch->descriptor, &event) == 0 ||
        (errno == ENOENT && epoll_ctl(loop->epoll, EPOLL_CTL_ADD, watch->descriptor, &event) == 0))
        return FAR_OK;
    return far_fail_errno(errno, "epoll_ctl");
}

void far_loop_ignore(far_loop *loop, far_watch *watch)
{
    (void)epoll_ctl(loop->epoll, EPOLL_CTL_DEL, watch->descriptor, NULL); /* may not be watched */
}

void far_loop_keep_polling(far_loop *loop, uint64_t duration)
{
    if (!duration)
        return;
    uint64_t now = far_now();
    bool late = !loop->awake_until && now < loop->gave_up_at + duration;
    loop->late_requests = late ? loop->late_requests + 1 : 0;
    if (loop->late_requests >= LATE_REQUESTS && now >= loop->moved_at + MOVE_PERIOD) {
        far_thread_move_away(pthread_self());
        loop->moved_at = now = far_now();
    }
    loop->awake_until = now + duration;
}

void far_loop_unwatch(far_loop *loop, far_watch *watch)
{
    far_loop_ignore(loop, watch);
    for (int i = 0; i < loop->event_count; i++)
        if (loop->events[i].data.ptr == watch)
            loop->events[i].data.ptr = NULL;
}

static void *run_loop(void *argument)
{
    far_loop *loop = argument;
    current = loop;
    while (!loop->stopping) {
        if (loop->awake_until && far_now() >= loop->awake_until) {
            loop->gave_up_at = loop->awake_until;
            loop->awake_until = 0;
        }
        int timeout = loop->busy || loop->awake_until ? 0 : -1;
        loop->event_count = epoll_wait(loop->epoll, loop->events, EVENTS, timeout);
        for (int i = 0; i < loop->event_count; i++) {
            far_watch *watch = loop->events[i].data.ptr;
            if (watch)
                watch->ready(watch, loop->events[i].events);
        }
        if (loop->busy)
            run_due_tasks(loop, false);
    }
    return NULL;
}

static void free_loop(far_loop *loop)
{
    far_descriptor_close(loop->timer.descriptor);
    far_descriptor_close(loop->epoll);
    free(loop);
}

static far_status start_loop(far_loop *loop, const char *name, const cpu_set_t *cpus)
{
    loop->epoll = FAR_OWN(epoll_create1(EPOLL_CLOEXEC));
    if (loop->epoll < 0)
        return far_fail_errno(errno, "epoll_create1");
    loop->timer.descriptor = FAR_OWN(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    if (loop->timer.descriptor < 0)
        return far_fail_errno(errno, "timerfd_create");
    FAR_TRY(far_loop_watch(loop, &loop->timer, EPOLLIN));
    return far_thread_start(&loop->thread, name, cpus, run_loop, loop);
}

far_status far_loop_create(const char *name, const cpu_set_t *cpus, far_loop **loop)
{
    far_loop *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a loop");
    made->timer = (far_watch){on_timer, -1};
    made->armed = FAR_FOREVER;
    far_status status = start_loop(made, name, cpus);
    if (status != FAR_OK) {
        free_loop(made);
        return status;
    }
    *loop = made;
    return FAR_OK;
}

static void stop_loop(void *loop)
{
    ((far_loop *)loop)->stopping = true;
}

void far_loop_destroy(far_loop *loop)
{
    far_loop_call(loop, stop_loop, loop);
    (void)pthread_join(loop->thread, NULL);
    free_loop(loop);
}
