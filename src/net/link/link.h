/* An agent's rails towards one peer. One task on the agent's loop updates them (link.c): it tracks
 * the addresses (candidates.c), connects (rails.c), detects silence (silence.c) and has broken
 * connections fenced (unfenced.c), and serves other backends' controls (control.c). Only that loop
 * uses the fields here, unless a comment says otherwise. */
#ifndef FAR_NET_LINK_LINK_H
#define FAR_NET_LINK_LINK_H

#include "net/dial.h"
#include "net/link/stream.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/error.h>
#include <farcopy/backend/network.h>

#define FAR_NET_TICK (20 * FAR_MILLISECOND)

enum { FAR_NET_MAX_RAILS = 32 };

typedef struct far_net_link far_net_link;
typedef struct far_net_rail far_net_rail;

/* A pair of addresses by which a rail might be reached. `dial` connects the express stream. */
typedef struct far_net_candidate {
    struct far_net_candidate *next;
    far_net_link *link;
    far_net_rail *rail; /* null until a rail over its cards has come up */
    far_pairing pairing;
    far_dial dial;
    bool withdrawn;     /* one end no longer lists its address */
    bool verified;      /* the peer has answered at this address */
    far_status outcome; /* of the last try; FAR_OK if none has failed */
    unsigned failures;  /* consecutive failed dials */
    uint64_t failed_at;
} far_net_candidate;

/* One of a rail's connections: a stream, and what the link knows of that stream. */
typedef struct far_net_connection {
    far_net_stream stream;
    far_net_rail *rail;
    far_dial dial;             /* used by bulk connections only */
    struct unfenced *unfenced; /* preallocated, so that fencing never needs memory */
    uint64_t heard;
    uint64_t progress;
    uint64_t sampled_at;    /* when `progress` was read */
    uint64_t quiet_since;   /* start of a wait without progress, or 0 */
    uint64_t peer_heard_at; /* when, during that wait, the peer was heard elsewhere */
} far_net_connection;

/* A pair of cards. Connection 0 is the express one, then come those for reads and those for writes,
 * so that each direction is spread over all loops. The rail is up while its express connection is
 * connected; the others connect when they get work. */
struct far_net_rail {
    far_net_link *link;
    far_net_connection *_Atomic connections; /* any thread; null until the rail first comes up */
    far_rail *core;
    far_net_candidate *candidate; /* the one in use, or null while the rail is down */
    far_pairing cards;            /* the pairing by which the rail first came up */
    char name[IF_NAMESIZE + FAR_ADDRESS_TEXT];
    uint64_t latency;
    uint64_t changed_at; /* when the rail came up or went down */
    uint64_t heard_at;
    unsigned failure_count; /* failures that came in quick succession */
    bool timed_out;         /* the last failure was a silence, and not a reset */

    /* A path whose MTU is too small lets handshakes and pings through, and loses all data. */
    bool stalling;   /* large packets are or were last stuck, and none has got through */
    unsigned stalls; /* consecutive failures of that kind, with no failed dial between them */
};

typedef enum far_net_activity { FAR_NET_ASLEEP, FAR_NET_TICKING, FAR_NET_USED } far_net_activity;

struct far_net_link {
    far_network *network;
    far_link *core;
    far_task task;
    far_dlist node;
    far_net_candidate *candidates;
    size_t candidate_count;
    uint64_t paired_at;
    uint64_t checked_at; /* when it last looked for new addresses */
    far_net_rail rails[FAR_NET_MAX_RAILS];
    unsigned connection_count; /* of each rail */
    far_route *route;
    uint64_t id;

    /* Any thread may use these. */
    _Atomic size_t rail_count;
    const char *_Atomic no_path_reason; /* why there is no candidate, or null */
    const void *_Atomic address;        /* the peer's, from which the candidates were made */
    _Atomic uint64_t interfaces_version;
    atomic_bool usable;
    _Atomic far_net_activity activity;
    _Atomic unsigned pollers;
    atomic_bool started;
    atomic_bool offers_blocks; /* the peer allows the path tcp */
    far_refs users;            /* the path tcp, and each control */
    far_inbox command_inbox;
    far_control *_Atomic controls[FAR_MAX_BACKENDS]; /* each from its first use on */

    /* The link error, which is set when the peer is gone. The loop writes these under the lock. */
    far_mutex lock;
    far_error error;
    uint64_t failed_at;
    bool reconnect_requested; /* a transfer was posted after the error */

    bool failed; /* the link error stands, so nothing is dialled */
    bool closing;
    bool reached;   /* the peer has answered, perhaps at an address that is gone */
    bool diagnosed; /* the core has a diagnosis */
    unsigned rails_up;
    uint64_t wanted_at;
    uint64_t silence_checked_at;
    uint64_t longest_wait; /* the last result of far_net_check_silence */
    far_dlist commands;
    size_t unfenced_count;
    size_t unfenced_controls; /* unfenced connections that had a control's request */
};

#define FAR_NET_EACH(element, array, count)                                                        \
    for (__typeof__ (&*(array))(element) = (array); (element) < (array) + (count); (element)++)

#define FAR_NET_EACH_CANDIDATE(candidate, link)                                                    \
    for (far_net_candidate * (candidate) = (link)->candidates; (candidate);                        \
         (candidate) = (candidate)->next)

/* link.c: the backend's table. */
far_status far_net_link_open(void *state, far_link *core, void **context);
void far_net_link_close(void *context);
far_status far_net_link_route(void *context, const far_query *query, far_answer *answer);
void far_net_link_submit(void *context, far_chunk *chunk);
void far_net_link_cancel_pending(void *context);
far_poll far_net_link_poll(void *context);
void far_net_link_set_polling(void *context, bool polling);

/* Runs the link's task after `delay`, or sooner. Any thread may call this, and the next two. */
void far_net_link_schedule(far_net_link *link, uint64_t delay);

/* Has the link connect if it is down. */
void far_net_link_wake_if_down(void *link);

/* For a transfer that finds the link down. Gives FAR_PENDING while it connects, or else the error
 * or FAR_ERR_NO_PATH. */
far_status far_net_link_await(far_net_link *link, const far_query *query, far_answer *answer);

size_t far_net_link_count_connected(const far_net_link *link);

/* Takes the link's rails down if the link has not been used for `idle`. Returns how many
 * connections that closes. */
size_t far_net_link_close_idle(far_net_link *link, uint64_t idle);

/* Returns whether a request that was sent, on this link or by a control's backend, may still take
 * effect. */
bool far_net_link_is_in_doubt(const far_net_link *link);

/* candidates.c. Any thread may find the candidates before the link is used. */
far_status far_net_candidates_find(far_net_link *link);
bool far_net_candidates_outdated(far_net_link *link); /* from any thread */
void far_net_candidates_update(far_net_link *link, uint64_t now);

/* Describes the result of each candidate other than `except`, which may be null. */
const char *far_net_candidates_report(const far_net_link *link, const far_net_candidate *except,
                                      far_dial_report *report);

/* Tells the core what keeps the link from working. */
void far_net_diagnose(far_net_link *link);

/* rails.c */
far_net_rail *far_net_rail_of(far_net_link *link, const far_pairing *pairing); /* or null */
void far_net_rails_repair(far_net_link *link);
void far_net_rails_dial(far_net_link *link, uint64_t now);
void far_net_rails_cancel_dials(far_net_link *link); /* cancels bulk dials too */

/* Takes a rail down; this thread's error message has the cause. */
void far_net_rail_fail(far_net_rail *rail, bool timed_out);

/* For a link with no rail up: gives an error and a message if the dials so far show that the peer
 * is gone, and otherwise FAR_OK. */
far_status far_net_rails_link_error(const far_net_link *link);

/* silence.c. Fails the rails that are dead. Returns how long the longest wait for the peer has
 * lasted, plus 1; or 0 if nothing waits. */
uint64_t far_net_check_silence(far_net_link *link, uint64_t now);

/* unfenced.c. An unfenced connection has ended here, but the owner may still be serving it. */
far_status far_net_unfenced_reserve(far_net_connection *connection); /* before each connection */
void far_net_unfenced_add(far_net_connection *connection, far_net_reset_result *leftover);

/* control.c. Updating returns whether a control needs the link to connect. */
bool far_net_controls_update(far_net_link *link);
void far_net_controls_fail(far_net_link *link); /* with the link error */
bool far_net_controls_in_doubt(const far_net_link *link);

#endif
