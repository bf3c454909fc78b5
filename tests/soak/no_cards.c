/* Takes the place of cards.c in a build without the rdma path, whose rounds are then skipped. */
#include "soak.h"

unsigned cards_open(void)
{
    skip_because("farcopy was built without infiniband/verbs.h");
}

void cards_enter(unsigned number)
{
    fail_because("member %u has no cards", number);
}

void cards_fail(unsigned rail, bool visibly)
{
    (void)visibly;
    cards_mend(rail);
}

void cards_mend(unsigned rail)
{
    fail_because("there is no rail %u", rail);
}

uint64_t cards_bytes(void)
{
    return 0;
}

void cards_report(void)
{
    fail_because("there are no cards");
}
