/* Random operations on the cache, and on a plain array that says what must happen. */
#include "cache/fake.h"

#include <sys/mman.h>

enum { PAGES = 48, OWNERS = 6, HOLDS = 6, MOST_RECORDS = 4096 };

struct range {
    size_t first;
    size_t end;
};

struct record {
    const far_registration *registration;
    struct range range;
    struct owner *owner;
    bool findable;
};

struct owner {
    far_cache_owner owner;
    struct range range; /* empty while it does not exist */
};

struct model {
    fake *driver;
    uint8_t *base;
    bool keeps; /* registrations outlive their owners, and none is ever evicted */
    struct record records[MOST_RECORDS];
    struct owner owners[OWNERS];
    struct {
        far_registration *registration;
        struct range range;
        struct owner *owner;
    } holds[HOLDS];
    uint64_t most_entries; /* if not 0, evictions make hits unpredictable */
    uint64_t hits;
    uint64_t misses;
};

static bool overlap(struct range a, struct range b)
{
    return a.first < b.end && b.first < a.end;
}

static struct range range_within(size_t first, size_t end)
{
    size_t count = test_magnitude(1, far_min(end - first, 12));
    size_t start = test_between(first, end - count);
    return (struct range){start, start + count};
}

static void release(struct model *model, size_t hold)
{
    far_cache_release(model->holds[hold].registration);
    model->holds[hold].registration = NULL;
}

static void acquire(struct model *model, size_t hold, struct owner *owner)
{
    release(model, hold);
    struct range range =
        owner ? range_within(owner->range.first, owner->range.end) : range_within(0, PAGES);
    uint64_t before = model->driver->asked;
    size_t skip = test_between(0, 100);
    far_registration *got = fake_acquire(
        model->driver, model->base + range.first * page_bytes() + skip,
        (range.end - range.first) * page_bytes() - 2 * skip, owner ? &owner->owner : NULL);
    bool hit = model->driver->asked == before;
    bool covered = false;
    bool known = false;
    struct record *spare = NULL;
    for (struct record *each = model->records; each < model->records + MOST_RECORDS; each++) {
        bool covers =
            each->findable && each->range.first <= range.first && each->range.end >= range.end;
        covered |= covers;
        known |= covers && each->registration == got;
        spare = each->findable ? spare : each;
    }
    check(spare && (!hit || known) && (model->most_entries || hit == covered));
    if (!hit)
        *spare = (struct record){got, range, owner, owner || model->keeps};
    model->hits += hit;
    model->misses += !hit;
    model->holds[hold].registration = got;
    model->holds[hold].range = range;
    model->holds[hold].owner = owner;
}

static void end_owner(struct model *model, struct owner *owner)
{
    for (size_t hold = 0; hold < HOLDS; hold++)
        if (model->holds[hold].owner == owner)
            release(model, hold);
    far_cache_disown(&owner->owner);
    for (struct record *each = model->records; each < model->records + MOST_RECORDS; each++)
        if (each->owner == owner) {
            each->owner = NULL;
            each->findable &= model->keeps;
        }
    *owner = (struct owner){0};
}

/* Gives a range new pages, as a correct program may: once nothing of its own is using them. */
static void replace(struct model *model)
{
    struct range range = range_within(0, PAGES);
    for (size_t hold = 0; hold < HOLDS; hold++)
        if (overlap(model->holds[hold].range, range))
            release(model, hold);
    for (struct owner *owner = model->owners; owner < model->owners + OWNERS; owner++)
        if (overlap(owner->range, range))
            end_owner(model, owner);
    for (struct record *each = model->records; each < model->records + MOST_RECORDS; each++)
        each->findable &= !overlap(each->range, range);

    uint8_t *start = model->base + range.first * page_bytes();
    size_t count = range.end - range.first;
    size_t bytes = count * page_bytes();
    uint64_t how = test_between(0, 2);
    if (how == 0)
        pages_map(start, count);
    else if (how == 1)
        check(madvise(start, bytes, MADV_DONTNEED) == 0);
    else
        check(mremap(pages_map(NULL, count), bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, start) ==
              start);
    pages_stamp(start, count);
}

static void step(struct model *model)
{
    size_t hold = test_between(0, HOLDS - 1);
    struct owner *owner = &model->owners[test_between(0, OWNERS - 1)];
    uint64_t choice = test_between(0, 19);
    if (choice < 5)
        acquire(model, hold, NULL);
    else if (choice < 13 && owner->range.end)
        acquire(model, hold, owner);
    else if (choice < 13)
        *owner = (struct owner){{.since = far_cache_generation()}, range_within(0, PAGES)};
    else if (choice < 16)
        release(model, hold);
    else if (choice < 18)
        end_owner(model, owner);
    else
        replace(model);
}

static void run(bool keeps, uint64_t most_entries)
{
    struct model *model = test_memory(1, sizeof *model);
    model->driver = fake_open(false);
    model->base = pages_map(NULL, PAGES);
    model->keeps = keeps;
    model->most_entries = most_entries;
    far_cache_configure(keeps ? most_entries : FAR_OFF, 0);
    far_cache_info before = fake_counters();
    for (unsigned steps = test_rounds(3000); steps > 0; steps--) {
        step(model);
        check(!most_entries || fake_counters().kept_entries <= far_max(most_entries, HOLDS));
    }
    far_cache_info after = fake_counters();
    check(after.hits - before.hits == model->hits && after.misses - before.misses == model->misses);
    check(model->hits > 20 && model->misses > 20);

    for (size_t hold = 0; hold < HOLDS; hold++)
        release(model, hold);
    for (size_t i = 0; i < OWNERS; i++)
        end_owner(model, &model->owners[i]);
    pages_unmap(model->base, PAGES);
    check_soon(model->driver->live == 0);
}

static void the_cache_matches_the_model(void)
{
    need_userfaultfd();
    run(true, 0);
}

static void it_matches_with_tight_bounds(void)
{
    need_userfaultfd();
    run(true, 7);
}

static void it_matches_where_nothing_is_kept(void)
{
    run(false, 0);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(the_cache_matches_the_model),
        TEST(it_matches_with_tight_bounds),
        TEST(it_matches_where_nothing_is_kept),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
