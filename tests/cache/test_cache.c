/* The registration cache with host memory, over a fake driver. */
#include "cache/fake.h"
#include "harness/census.h"
#include "harness/node.h"

#include <farcopy/backend/pinning.h>

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE page_bytes()

static far_cache_owner new_owner(void)
{
    return (far_cache_owner){.since = far_cache_generation()};
}

static void a_range_inside_an_earlier_one_is_a_hit(void)
{
    fake *driver = fake_open(false);
    fake *other = fake_open(false);
    uint8_t *pages = pages_map(NULL, 8);
    far_cache_owner owner = new_owner();
    far_cache_info before = fake_counters();
    check(!fake_touch(driver, pages + PAGE + 1, 3 * PAGE, &owner));
    check(fake_touch(driver, pages + PAGE, 4 * PAGE, &owner));
    check(fake_touch(driver, pages + 2 * PAGE, 1, NULL));
    check(!fake_touch(driver, pages + PAGE - 1, 2, &owner));
    check(!fake_touch(other, pages + PAGE, 1, &owner));
    far_cache_info after = fake_counters();
    check(after.hits == before.hits + 2 && after.misses == before.misses + 3);
    check(after.entries == 3 && after.bytes == 7 * PAGE && after.kept_entries == 0);

    far_cache_request request = {(uintptr_t)pages + 7 * PAGE, 1, -1, false, false, &owner};
    far_registration *read_only;
    check_ok(far_cache_acquire(&driver->registrar, &request, &read_only));
    far_cache_release(read_only);
    check(!fake_touch(driver, pages + 7 * PAGE, 1, &owner));
    far_cache_disown(&owner);
    pages_unmap(pages, 8);
    check_status(far_cache_describe((far_cache_kind)6, &after), FAR_ERR_NOT_FOUND);
}

/* The filter kills at any system call but exit, and the allocator's count must stand still. */
static void a_hit_makes_no_system_call_and_allocates_nothing(void)
{
    if (TEST_TSAN || TEST_ASAN)
        skip_because("the sanitizers make system calls of their own");
    pid_t child = test_fork();
    if (child == 0) {
        fake *driver = fake_open(false);
        far_cache_owner owner = new_owner();
        far_cache_request request = {(uintptr_t)pages_map(NULL, 1), 8, -1, true, false, &owner};
        far_cache_configure(FAR_OFF, 0); /* no monitor, which would keep the process alive */
        fake_touch(driver, far_pointer(request.address), 8, &owner);
        uint64_t allocated = mallinfo2().uordblks;
        struct sock_filter only_exit[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
            BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 0, 1),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL),
        };
        struct sock_fprog filter = {FAR_COUNT(only_exit), only_exit};
        check(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
              prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
        far_registration *held;
        long failures = 0;
        for (int i = 0; i < 1000; i++)
            failures += far_cache_acquire(&driver->registrar, &request, &held) != FAR_OK;
        syscall(SYS_exit, failures || driver->asked != 1 || mallinfo2().uordblks != allocated);
    }
    test_join(child);
}

static void unmap_and_map(uint8_t *pages)
{
    pages_unmap(pages + PAGE, 1);
    pages_map(pages + PAGE, 1);
}

static void move_away(uint8_t *pages)
{
    void *elsewhere = pages_map(NULL, 4);
    check(mremap(pages, 4 * PAGE, 4 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) == elsewhere);
    pages_map(pages, 4);
    pages_unmap(elsewhere, 4);
}

static void discard(uint8_t *pages)
{
    check(madvise(pages + 3 * PAGE, PAGE, MADV_DONTNEED) == 0);
}

static void memory_that_changed_is_never_a_hit(void)
{
    static void (*const changes[])(uint8_t *) = {unmap_and_map, move_away, discard};
    need_userfaultfd();
    fake *driver = fake_open(false);
    uint8_t *pages = pages_map(NULL, 4);
    uint64_t invalidations = fake_counters().invalidations;
    for (size_t i = 0; i < 100 * FAR_COUNT(changes); i++) {
        far_cache_owner first = new_owner();
        check(!fake_touch(driver, pages, 4 * PAGE, i % 2 ? &first : NULL));
        far_cache_disown(&first);
        far_cache_owner second = new_owner();
        check(fake_touch(driver, pages, 4 * PAGE, &second));
        far_cache_disown(&second);
        changes[i % FAR_COUNT(changes)](pages);
        far_cache_request request = {(uintptr_t)pages, 1, -1, true, false, NULL};
        far_registration *none;
        check_status(far_cache_find(&driver->registrar, &request, &none), FAR_ERR_NOT_FOUND);
        pages_map(pages, 4); /* one mapping again, as mremap demands */
    }
    check(fake_counters().invalidations == invalidations + 100 * FAR_COUNT(changes));
    check_soon(driver->live == 0);
    pages_unmap(pages, 4);
}

static void map_use_and_unmap(unsigned number, void *driver)
{
    for (unsigned round = test_rounds(600); round > 0; round--) {
        uint8_t *pages = pages_map(NULL, 2);
        far_cache_owner owner = new_owner();
        fake_touch(driver, pages, 2 * PAGE, number % 2 ? &owner : NULL);
        far_cache_disown(&owner);
        pages_unmap(pages, 2);
    }
}

/* One thread's munmap has not returned yet when another maps the address and looks it up. */
static void an_address_that_another_thread_has_just_freed_is_never_a_hit(void)
{
    need_userfaultfd();
    test_threads(4, map_use_and_unmap, fake_open(false));
}

/* The allocator trims and unmaps with its own locks held. */
static void allocate_use_and_free(unsigned number, void *driver)
{
    (void)number;
    for (unsigned round = test_rounds(150); round > 0; round--) {
        size_t count = test_magnitude(1, 200);
        void *pages = aligned_alloc(PAGE, count * PAGE);
        check(pages);
        fake_touch(driver, pages, count * PAGE, NULL);
        free(pages);
        (void)malloc_trim(0);
    }
}

static void freed_memory_deadlocks_nothing(void)
{
    fake *driver = fake_open(false);
    driver->blind = true;
    test_threads(4, allocate_use_and_free, driver);
    check(driver->pins > 0);
}

static void shared_memory_is_not_kept(void)
{
    fake *driver = fake_open(false);
    uint8_t *pages = pages_map(NULL, 2);
    check(mmap(pages + PAGE, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED,
               -1, 0) != MAP_FAILED);
    far_cache_owner owner = new_owner();
    check(!fake_touch(driver, pages, 2 * PAGE, &owner) && fake_touch(driver, pages, 1, NULL));
    far_cache_disown(&owner);
    check(driver->live == 0 && !fake_touch(driver, pages + PAGE, 1, NULL) && driver->live == 0);
    pages_unmap(pages, 2);
}

static void the_kernel_still_writes_to_watched_memory(void)
{
    need_userfaultfd();
    fake *driver = fake_open(false);
    driver->blind = true;
    uint8_t *pages = pages_map(NULL, 4);
    discard(pages);
    check(!fake_touch(driver, pages, 4 * PAGE, NULL) && driver->live == 1);
    int zeros = open("/dev/zero", O_RDONLY | O_CLOEXEC);
    check(read(zeros, pages, 4 * PAGE) == (ssize_t)(4 * PAGE) && close(zeros) == 0);
    pages_unmap(pages, 4);
}

static far_status use_without_userfaultfd(void *unused)
{
    (void)unused;
    fake *driver = fake_open(false);
    uint8_t *page = pages_map(NULL, 1);
    far_cache_owner owner = new_owner();
    check(!fake_touch(driver, page, 8, &owner) && fake_touch(driver, page, 8, &owner));
    far_cache_disown(&owner);
    check(driver->live == 0 && !fake_touch(driver, page, 8, NULL) && driver->live == 0);
    return FAR_OK;
}

static void without_userfaultfd_a_registration_ends_with_its_owner(void)
{
    process *denied = process_start(NULL);
    process_deny(denied, SYS_userfaultfd, EPERM);
    check_ok(process_call(denied, use_without_userfaultfd, NULL, 0));
}

static void the_bounds_evict_what_is_unused(void)
{
    need_userfaultfd();
    fake *driver = fake_open(false);
    uint8_t *pages = pages_map(NULL, 32);
    far_cache_configure(4, 0);
    uint64_t evictions = fake_counters().evictions;
    far_registration *held = fake_acquire(driver, pages, 1, NULL);
    for (size_t page = 1; page < 32; page++) {
        fake_touch(driver, pages + page * PAGE, 1, NULL);
        check(fake_touch(driver, pages + PAGE, 1, NULL)); /* used lately, so it stays */
        check(driver->live == far_min(page + 1, 4));
    }
    check(fake_touch(driver, pages, 1, NULL) && fake_counters().evictions == evictions + 28);
    far_cache_release(held);

    far_cache_configure(100, 6 * PAGE);
    check(!fake_touch(driver, pages + 8 * PAGE, 5 * PAGE, NULL) && driver->live_bytes == 6 * PAGE);
    check(!fake_touch(driver, pages, 7 * PAGE, NULL) && driver->live_bytes <= 6 * PAGE);
    pages_unmap(pages, 32);
}

static void the_limit_evicts_and_retries_and_then_is_named(void)
{
    fake *driver = fake_open(false);
    driver->most_bytes = 4 * PAGE;
    uint8_t *pages = pages_map(NULL, 12);
    far_cache_owner owner = new_owner();
    for (size_t page = 0; page < 4; page++)
        fake_touch(driver, pages + page * PAGE, 1, &owner);
    far_registration *held = fake_acquire(driver, pages + 4 * PAGE, 3 * PAGE, &owner);
    check(driver->live == 2);

    far_cache_request request = {(uintptr_t)pages + 8 * PAGE, 2 * PAGE, -1, true, false, &owner};
    far_registration *more;
    check_error(far_cache_acquire(&driver->registrar, &request, &more), FAR_ERR_LIMIT,
                "RLIMIT_MEMLOCK");
    check(test_error_says("the fake is full") && driver->live == 1);
    far_cache_release(held);
    check(!fake_touch(driver, pages + 8 * PAGE, 2 * PAGE, &owner));
    far_cache_disown(&owner);
    pages_unmap(pages, 12);
}

static void a_refusal_is_remembered_while_its_owner_lasts(void)
{
    fake *driver = fake_open(false);
    uint8_t *page = pages_map(NULL, 1);
    far_cache_owner owner = new_owner();
    far_cache_request request = {(uintptr_t)page, 8, -1, true, false, &owner};
    far_registration *none;
    for (int i = 0; i < 4; i++) {
        far_status answer = i < 2 ? FAR_ERR_DEVICE : FAR_ERR_UNSUPPORTED;
        driver->answer = answer;
        check_error(far_cache_acquire(&driver->registrar, &request, &none), answer, "fake refuses");
    }
    check(driver->asked == 3);
    driver->answer = FAR_OK;
    far_cache_disown(&owner);
    check(!fake_touch(driver, page, 8, NULL));
    pages_unmap(page, 1);
}

struct crowd {
    fake *driver;
    uint8_t *page;
    far_cache_owner owner;
};

/* Flushing takes the cache's lock for writing. */
static void dawdle_and_use_the_cache(fake *driver)
{
    (void)driver;
    check_ok(far_cache_flush());
    test_sleep(20 * FAR_MILLISECOND);
}

static void touch_together(unsigned number, void *shared)
{
    (void)number;
    struct crowd *crowd = shared;
    fake_touch(crowd->driver, crowd->page, 8, &crowd->owner);
}

static void threads_that_miss_together_pin_once_and_outside_the_lock(void)
{
    struct crowd crowd = {fake_open(false), pages_map(NULL, 1), new_owner()};
    crowd.driver->pinning = dawdle_and_use_the_cache;
    test_threads(8, touch_together, &crowd);
    check(crowd.driver->asked == 1);
    far_cache_disown(&crowd.owner);
    pages_unmap(crowd.page, 1);
}

static void *release_later(void *registration)
{
    test_sleep(20 * FAR_MILLISECOND);
    far_cache_release(registration);
    return NULL;
}

static void exclusive_registrations_never_overlap_or_outlive_their_owner(void)
{
    fake *driver = fake_open(true);
    uint8_t *pages = pages_map(NULL, 4);
    far_cache_owner owner = new_owner();
    far_registration *held = fake_acquire(driver, pages + 100, 100, &owner);
    check(held->length == 100 && !fake_touch(driver, pages + 200, 100, &owner));
    far_cache_request around = {(uintptr_t)pages, 4 * PAGE, -1, true, false, &owner};
    far_registration *none;
    check_error(far_cache_acquire(&driver->registrar, &around, &none), FAR_ERR_UNSUPPORTED,
                "overlaps");
    far_cache_release(held);
    held = fake_acquire(driver, pages, 4 * PAGE, &owner);
    check(driver->live == 1);

    pthread_t user;
    check(pthread_create(&user, NULL, release_later, held) == 0);
    far_cache_disown(&owner);
    check(driver->live == 0 && pthread_join(user, NULL) == 0);
    pages_unmap(pages, 4);
}

static void pin_views(fake *driver, far_agent *agent, uint8_t *memory, size_t count)
{
    far_region **views = test_memory(count, sizeof(far_region *));
    for (size_t i = 0; i < count; i++) {
        far_registration *held;
        check_ok(far_region_register(agent, memory + 64 * i, 64, NULL, &views[i]));
        check_ok(far_region_pin(views[i], &driver->registrar, &held));
        far_cache_release(held);
    }
    for (size_t i = 0; i < count; i++)
        check_ok(far_region_deregister(views[i]));
}

static void a_hundred_thousand_views_pin_once(void)
{
    const size_t count = TEST_TSAN ? 10000 : 100000;
    far_agent *agent = node_start(NULL, "viewer", NULL)->agent;
    for (int exclusive = 0; exclusive <= 1; exclusive++) {
        fake *driver = fake_open(exclusive);
        void *allocation;
        check_ok(far_memory_allocate(64 * count, &allocation));
        pin_views(driver, agent, allocation, count);
        check_ok(far_memory_free(allocation));
        check(driver->pins == 1 && driver->live == 0);

        size_t pages = 64 * count / PAGE + 1;
        uint8_t *memory = pages_map(NULL, pages);
        far_region *whole;
        far_region *part;
        check_ok(far_region_register(agent, memory, pages * PAGE, NULL, &whole));
        check_ok(far_region_register(agent, memory, PAGE, NULL, &part));
        pin_views(driver, agent, memory, count);
        check_ok(far_region_deregister(part));
        check_ok(far_region_deregister(whole));
        check(driver->pins == 2);
        pages_unmap(memory, pages);
    }
}

static void a_view_is_pinned_alone_where_its_region_is_too_large(void)
{
    far_agent *agent = node_start(NULL, "viewer", NULL)->agent;
    fake *driver = fake_open(false);
    driver->most_bytes = 2 * PAGE;
    uint8_t *memory = pages_map(NULL, 8);
    far_region *whole;
    check_ok(far_region_register(agent, memory, 8 * PAGE, NULL, &whole));
    pin_views(driver, agent, memory, 8 * PAGE / 64);
    check(driver->pins == 8);
    check_ok(far_region_deregister(whole));
    pages_unmap(memory, 8);
}

static void a_forked_child_starts_with_nothing_and_flushing_ends_the_threads(void)
{
    need_userfaultfd();
    fake *driver = fake_open(false);
    uint8_t *page = pages_map(NULL, 1);
    unsigned threads = census_threads(getpid());
    unsigned descriptors = census_descriptors(getpid());
    check(!fake_touch(driver, page, 8, NULL));
    pid_t child = test_fork();
    if (child == 0) {
        check(fake_counters().entries == 0);
        if (!TEST_TSAN) /* which lets no child of threads start one */
            check(!fake_touch(driver, page, 8, NULL) && fake_touch(driver, page, 8, NULL));
        pages_unmap(page, 1);
        _exit(0);
    }
    test_join(child);
    check(fake_touch(driver, page, 8, NULL));
    check_ok(far_cache_flush());
    check(driver->live == 0 && census_descriptors(getpid()) == descriptors);
    check_soon(census_threads(getpid()) <= threads);
    pages_unmap(page, 1);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_range_inside_an_earlier_one_is_a_hit),
        TEST(a_hit_makes_no_system_call_and_allocates_nothing),
        TEST(memory_that_changed_is_never_a_hit),
        TEST(an_address_that_another_thread_has_just_freed_is_never_a_hit),
        TEST(freed_memory_deadlocks_nothing),
        TEST(shared_memory_is_not_kept),
        TEST(the_kernel_still_writes_to_watched_memory),
        TEST(without_userfaultfd_a_registration_ends_with_its_owner),
        TEST(the_bounds_evict_what_is_unused),
        TEST(the_limit_evicts_and_retries_and_then_is_named),
        TEST(a_refusal_is_remembered_while_its_owner_lasts),
        TEST(threads_that_miss_together_pin_once_and_outside_the_lock),
        TEST(exclusive_registrations_never_overlap_or_outlive_their_owner),
        TEST(a_hundred_thousand_views_pin_once),
        TEST(a_view_is_pinned_alone_where_its_region_is_too_large),
        TEST(a_forked_child_starts_with_nothing_and_flushing_ends_the_threads),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
