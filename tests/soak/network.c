/* The hosts of a round, and what befalls the links between them. */
#include "soak.h"

#include "tcp/lab.h"

enum { MOST_LINKS = 3 };

typedef enum condition { SOUND, CUT, BLACKHOLED } condition;

struct network {
    lab *hosts; /* null where the links are rails of cards */
    unsigned count;
    condition links[MOST_LINKS];
    unsigned mishaps;
    unsigned outages; /* of all links at once */
};

network *network_open(wiring kind)
{
    static const unsigned megabits[] = {0, 0, 2000, 300};
    if (kind == LOOPBACK)
        return NULL;
    network *self = test_memory(1, sizeof *self);
    if (kind == CARDS) {
        self->count = cards_open();
        return self;
    }
    self->hosts = lab_open();
    for (uint64_t count = test_between(2, MOST_LINKS); count > 0; count--)
        lab_link(self->hosts, megabits[test_between(0, FAR_COUNT(megabits) - 1)]);
    self->count = self->hosts->links;
    return self;
}

wiring network_wiring(const network *self)
{
    return !self ? LOOPBACK : self->hosts ? LINKS : CARDS;
}

static void impair(network *self, unsigned link, condition mishap, bool begins)
{
    if (self->hosts)
        (mishap == CUT ? lab_cut : lab_blackhole)(self->hosts, link, begins);
    else if (begins)
        cards_fail(link, mishap == CUT);
    else
        cards_mend(link);
}

static void set_link(network *self, unsigned link, condition wanted)
{
    condition before = self->links[link];
    if (before == wanted)
        return;
    if (before != SOUND)
        impair(self, link, before, false);
    if (wanted != SOUND)
        impair(self, link, wanted, true);
    self->links[link] = wanted;
    self->mishaps += wanted != SOUND;
}

process *network_start(network *self, unsigned number)
{
    if (!self)
        return process_start(NULL);
    /* An agent uses the interfaces that are up when it starts. */
    for (unsigned link = 0; link < self->count; link++)
        if (self->links[link] == CUT)
            set_link(self, link, BLACKHOLED);
    if (!self->hosts)
        cards_enter(number);
    return self->hosts && number == LONER ? lab_start_far(self->hosts) : process_start(NULL);
}

static condition any_mishap(void)
{
    return test_between(0, 1) ? CUT : BLACKHOLED;
}

static bool is_out(const network *self)
{
    for (unsigned link = 0; link < self->count; link++)
        if (self->links[link] == SOUND)
            return false;
    return true;
}

static void flap(network *self, unsigned link)
{
    for (uint64_t changes = test_between(2, 6); changes > 0; changes--) {
        set_link(self, link, self->links[link] == SOUND ? any_mishap() : SOUND);
        test_sleep(test_magnitude(FAR_MILLISECOND, 100 * FAR_MILLISECOND));
    }
}

void network_disturb(network *self)
{
    if (!self)
        return;
    unsigned link = (unsigned)test_between(0, self->count - 1);
    bool was_out = is_out(self);
    uint64_t fate = test_between(0, 11);
    if (fate < (was_out ? 10 : 4))
        set_link(self, link, SOUND);
    else if (fate < 6)
        network_mend(self);
    else if (fate < 10)
        set_link(self, link, any_mishap());
    else if (fate < 11)
        flap(self, link);
    else
        for (link = 0; link < self->count; link++)
            set_link(self, link, any_mishap());
    self->outages += !was_out && is_out(self);
}

void network_mend(network *self)
{
    for (unsigned link = 0; self && link < self->count; link++)
        set_link(self, link, SOUND);
}

void network_report(const network *self)
{
    if (self)
        print_message("%u links: one was lost %u times, and all %u times\n", self->count,
                      self->mishaps, self->outages);
    if (network_wiring(self) == CARDS)
        cards_report();
}
