#include "harness/gathering.h"

#include <string.h>

static bool meet(gathering *self, unsigned ranks)
{
    unsigned complete = (self->arrivals++ / ranks + 1) * ranks;
    check_soon(self->arrivals >= complete || self->abandoned);
    return self->arrivals >= complete;
}

int gathering_join(gathering *self, unsigned rank, unsigned ranks, const void *own, void *all,
                   size_t length)
{
    check(length <= sizeof self->bytes / ranks);
    memcpy(self->bytes + rank * length, own, length);
    if (!meet(self, ranks))
        return -1;
    memcpy(all, self->bytes, ranks * length);
    return meet(self, ranks) ? 0 : -1;
}
