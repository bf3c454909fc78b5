/* An agent's rails towards one peer. One task on the agent's loop tends them (link.c): it follows
 * the addresses (ways.c), connects (rails.c), listens for silence (silence.c) and has broken
 * connections fenced (doubts.c). Unless they say otherwise, the fields here are that loop's alone.
 */
#ifndef FAR_TCP_LINK_H
#define FAR_TCP_LINK_H

#include "backends/tcp/stream.h"
#include "base/clock.h"
#include "base/dial.h"
#include "base/error.h"

#define FAR_TCP_TICK (20 * FAR_MILLISECOND)

enum { FAR_TCP_MOST_RAILS = 32 };

typedef struct far_tcp_link far_tcp_link;
typedef struct far_tcp_rail far_tcp_rail;

/* One address by which a rail might be reached. Its dial is for the express connection. */
typedef struct far_tcp_way {
    struct far_tcp_way *next;
    far_tcp_link *link;
    far_tcp_rail *rail; /* null until one over its cards has come up */
    far_pairing pairing;
    far_dial dial;
    bool withdrawn;     /* one end no longer lists its address */
    bool proven;        /* the peer has answered there */
    far_status outcome; /* of the last try; FAR_OK if none has failed */
    unsigned failures;  /* in a row */
    uint64_t failed_at;
} far_tcp_way;

/* A stream, with what the link knows of it. */
typedef struct far_tcp_lane {
    far_tcp_stream stream;
    far_tcp_rail *rail;
    far_dial dial;       /* for bulk data */
    struct doubt *doubt; /* kept ready, since a connection must be fenced whatever memory is left */
    uint64_t heard;
    uint64_t progress;
    uint64_t looked_at;    /* when that was asked for */
    uint64_t quiet_since;  /* it has waited in vain since then; 0 if it has not */
    uint64_t witnessed_at; /* when, during that wait, the peer was heard on another lane */
} far_tcp_lane;

/* A pair of cards. Lane 0 is express, then come those for reads and those for writes, so that
 * each direction is dealt to all loops. The rail is up
 * while the express lane is connected; the others connect when they get work. */
struct far_tcp_rail {
    far_tcp_link *link;
    far_tcp_lane *_Atomic lanes; /* any thread; null until it first comes up */
    far_rail *core;
    far_tcp_way *way;  /* by which it is up, or null */
    far_pairing cards; /* by which it first came up */
    char name[IF_NAMESIZE + FAR_ADDRESS_TEXT];
    uint64_t latency;
    uint64_t changed_at; /* when it came up or went down */
    uint64_t heard_at;
    unsigned strikes; /* failures that came in quick succession */
    bool silenced;    /* the last one was a silence, and not a reset */

    /* A path whose MTU is too small lets handshakes and pings through, and loses all data. */
    bool stalling; /* it waits in vain for large packets or last failed so, and has carried none */
    unsigned stalls; /* failures of that kind in a row, with no failed dial between them */
};

typedef enum far_tcp_activity { FAR_TCP_ASLEEP, FAR_TCP_TICKING, FAR_TCP_USED } far_tcp_activity;

struct far_tcp_link {
    far_tcp *tcp;
    far_link *core;
    far_task task;
    far_chain node;
    far_tcp_way *ways;
    size_t way_count;
    uint64_t paired_at;
    uint64_t checked_at; /* for new addresses */
    far_tcp_rail rails[FAR_TCP_MOST_RAILS];
    unsigned lane_count; /* of each rail */
    far_route *route;
    uint64_t id;

    /* Any thread. */
    _Atomic size_t rail_count;
    const char *_Atomic absence; /* why there is no way to the peer, or null */
    const void *_Atomic address; /* the peer's, from which the ways were made */
    _Atomic uint64_t interfaces_version;
    atomic_bool usable;
    _Atomic far_tcp_activity activity;
    _Atomic unsigned attendants;
    atomic_bool started;

    /* That the peer is gone. The loop writes these under the lock. */
    far_mutex lock;
    far_error verdict;
    uint64_t judged_at;
    bool appealed; /* by a transfer that was posted since */

    bool judged; /* so nothing is dialled */
    bool closing;
    bool reached;   /* the peer has answered, perhaps by a way that is gone */
    bool diagnosed; /* the core has a diagnosis */
    unsigned rails_up;
    uint64_t wanted_at;
    uint64_t listened_at;
    uint64_t longest_wait; /* as far_tcp_listen gave it then */
    far_chain doubts;
    size_t doubt_count;
};

#define FAR_TCP_EACH(element, array, count)                                                        \
    for (__typeof__ (&*(array))(element) = (array); (element) < (array) + (count); (element)++)

#define FAR_TCP_EACH_WAY(way, link)                                                                \
    for (far_tcp_way * (way) = (link)->ways; (way); (way) = (way)->next)

/* link.c: the backend's table. */
far_status far_tcp_link_open(void *state, far_link *core, void **context);
void far_tcp_link_close(void *context);
far_status far_tcp_link_route(void *context, const far_query *query, far_answer *answer);
void far_tcp_link_submit(void *context, far_chunk *chunk);
void far_tcp_link_sweep(void *context);
far_poll far_tcp_link_poll(void *context);
void far_tcp_link_attend(void *context, bool attending);

size_t far_tcp_link_connections(const far_tcp_link *link);

/* Takes its rails down if it has not been used for `idle`. Returns how many connections end. */
size_t far_tcp_link_close_idle(far_tcp_link *link, uint64_t idle);

/* ways.c */
far_status far_tcp_ways_find(far_tcp_link *link); /* from any thread, before the link is used */
bool far_tcp_ways_outdated(far_tcp_link *link);   /* from any thread */
void far_tcp_ways_update(far_tcp_link *link, uint64_t now);
void far_tcp_ways_free(far_tcp_link *link);

/* What each way has given, but for `except`, which may be null. */
const char *far_tcp_ways_report(const far_tcp_link *link, const far_tcp_way *except,
                                far_dial_report *report);

/* Tells the core what keeps the link from working. */
void far_tcp_diagnose(far_tcp_link *link);

/* rails.c */
far_tcp_rail *far_tcp_rail_of(far_tcp_link *link, const far_pairing *pairing); /* or null */
void far_tcp_rails_repair(far_tcp_link *link);
void far_tcp_rails_dial(far_tcp_link *link, uint64_t now);
void far_tcp_rails_hang_up(far_tcp_link *link); /* drops every dial */

/* Takes a rail down for the cause in this thread's message. */
void far_tcp_rail_fail(far_tcp_rail *rail, bool silenced);

/* With no rail up: gives an error and a message if the tries so far show that the peer is gone. */
far_status far_tcp_rails_judge(const far_tcp_link *link);

/* silence.c. Returns how long the longest wait for the peer has lasted, plus 1; or 0. */
uint64_t far_tcp_listen(far_tcp_link *link, uint64_t now);

/* doubts.c. A doubt is a connection that has ended here, and that the owner may still serve. */
far_status far_tcp_doubts_reserve(far_tcp_lane *lane); /* before each connection */
void far_tcp_doubts_add(far_tcp_lane *lane, far_tcp_remains *remains);
void far_tcp_doubts_tend(far_tcp_link *link);

/* Whether an abandoned write may still land, so that no new transfer may begin. */
bool far_tcp_doubts_block(const far_tcp_link *link);

/* Whether any request may still take effect, abandoned or not. */
bool far_tcp_doubts_matter(const far_tcp_link *link);

/* The peer is gone: fails the chunks in doubt, with this thread's message. */
void far_tcp_doubts_condemn(far_tcp_link *link, far_status verdict);

/* For a link that is closed. The owner fences its connections when the next link connects. */
void far_tcp_doubts_free(far_tcp_link *link);

#endif
