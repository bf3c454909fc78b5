#include "weights/chain.h"

/* A relay that still pulls must have joined earlier, or two could wait for each other. */
static bool can_serve(const far_client *relay, const far_client *reader, uint64_t ticks)
{
    return relay != reader && relay->flags & FAR_WEIGHTS_SERVING && !relay->suspect &&
           relay->edition == reader->edition && far_client_is_heard(relay, ticks) &&
           (!(relay->flags & FAR_WEIGHTS_PULLING) || relay->order < reader->order) &&
           memcmp(relay->signature, reader->signature, sizeof relay->signature) == 0;
}

static bool is_busy(const far_table *clients, const far_client *relay, bool same_host,
                    uint64_t ticks)
{
    const far_client *reader = far_table_get(clients, relay->readers[same_host]);
    return reader && reader->relay == relay->id && !reader->suspect &&
           far_client_is_pulling(reader, ticks);
}

/* The best relay is on the reader's host, has everything, and is at the end of the chain. */
static uint64_t merit_of(const far_client *relay, const far_client *reader)
{
    return (uint64_t)(relay->host == reader->host) << 63 |
           (uint64_t) !(relay->flags & FAR_WEIGHTS_PULLING) << 62 | relay->order;
}

far_client *far_chain_attach(const far_table *clients, far_client *reader, uint64_t ticks,
                             bool even_busy)
{
    far_client *relay = far_table_get(clients, reader->relay);
    if (relay && relay->serial == reader->relay_serial)
        relay->suspect = true;
    reader->relay = 0;

    far_client *best = NULL;
    for (size_t position = 0; (relay = far_table_next(clients, &position));)
        if (can_serve(relay, reader, ticks) &&
            (even_busy || !is_busy(clients, relay, relay->host == reader->host, ticks)) &&
            (!best || merit_of(relay, reader) > merit_of(best, reader)))
            best = relay;
    if (best) {
        reader->relay = best->id;
        reader->relay_serial = best->serial;
        best->readers[best->host == reader->host] = reader->id;
    }
    return best;
}
