/* The stand-in cards of a round, and what befalls their ports. */
#include "soak.h"

#include "card/card.h"

unsigned cards_open(void)
{
    static const char *const profiles[] = {"mlx5", "mlx5_ib", "bnxt_re", "ionic"};
    unsigned rails = (unsigned)test_between(2, 3);
    char *settings = test_text("profile=%s hosts=%d cards=%u latency=%" PRIu64 "us hurry=50",
                               profiles[test_between(0, FAR_COUNT(profiles) - 1)], MEMBERS, rails,
                               test_between(0, 1) * test_magnitude(10, 2000));
    print_message("%s\n", settings);
    card_start(settings);
    return rails;
}

void cards_enter(unsigned number)
{
    card_use_host((int)number);
}

/* It strikes one host's port, or the rail on every host. */
void cards_fail(unsigned rail, bool visibly)
{
    const char *fault = visibly ? "up=0" : test_between(0, 2) ? "cut=1" : "lose_acks=1";
    uint64_t victim = test_between(0, MEMBERS);
    for (unsigned host = 0; host < MEMBERS; host++)
        if (victim == host || victim == MEMBERS)
            card_set((int)CARD(host, rail), fault);
}

void cards_mend(unsigned rail)
{
    for (unsigned host = 0; host < MEMBERS; host++)
        card_set((int)CARD(host, rail), "up=1 cut=0 lose_acks=0");
}

uint64_t cards_bytes(void)
{
    return card_count(CARD_ALL).bytes;
}

/* Every member has left or died by now. */
void cards_report(void)
{
    check_soon(card_count(CARD_ALL).contexts == 0);
    card_counts counts = card_count(CARD_ALL);
    print_message("the cards moved %" PRIu64 " MiB on %" PRIu64 " queue pairs, and %" PRIu64
                  " requests failed\n",
                  counts.bytes / FAR_MIB, counts.queue_pairs_made, counts.failures);
    check(counts.bytes > 0 && counts.overruns == 0);
    check_that(counts.strays == 0, "a card reached memory that had been freed");
}
