/* What publishers and subscribers share: an agent, a thread that serves its queue, its peers, and
 * the link to the directory. `lock` guards all of it, and the state of the role around it too. */
#ifndef FAR_WEIGHTS_MEMBER_H
#define FAR_WEIGHTS_MEMBER_H

#include "util/fork.h"
#include "weights/message.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/sync.h>
#include <farcopy/network.h>
#include <farcopy/weights.h>

#include <pthread.h>

/* Members ping the directory, and relays their readers, at each tick. Others' silence is counted in
 * ticks and not by the clock, so a process that was itself stopped blames nobody. */
#define FAR_WEIGHTS_TICK (500 * FAR_MILLISECOND)
#define FAR_WEIGHTS_SILENT_TICKS 6U
#define FAR_WEIGHTS_SILENCE (FAR_WEIGHTS_SILENT_TICKS * FAR_WEIGHTS_TICK)

typedef struct far_member far_member;

/* The member's thread calls these under the lock. */
typedef struct far_member_ops {
    /* Whether the role has a use for the directory now. Looking for it can block the thread. */
    bool (*needs_directory)(far_member *member);

    /* The directory was found, and may know nothing of this member. Or with a status other than
     * FAR_OK, what listens there will never admit it. */
    void (*found_directory)(far_member *member, far_status status, bool is_new);

    /* Members are named by their agents' incarnations. */
    void (*receive)(far_member *member, uint64_t sender, far_message_type type, far_reader *fields);

    /* Optional. Some transfers may have ended or been released, so the role tests its own. */
    void (*transfers_ended)(far_member *member);
    void (*tick)(far_member *member);
} far_member_ops;

struct far_member {
    const far_member_ops *ops;
    uint32_t fork_epoch;
    far_weights_options options; /* with a token of its own, and without the agent's options */
    char host[256];              /* of the directory; empty if there is none */
    uint32_t port;

    far_agent *agent;
    uint64_t id;
    far_queue *queue;
    pthread_t thread;
    bool started;

    far_mutex lock;
    _Atomic uint32_t changes; /* the word that waiting callers sleep on */
    bool stopping;
    uint64_t ticks;
    far_table peers; /* by incarnation */

    uint64_t directory; /* 0 until one was found */
    uint8_t key[FAR_WEIGHTS_KEY_BYTES];
    uint64_t heard_at; /* from the directory; 0 if it is known to be gone */
    uint64_t search_at;
    char news[FAR_MESSAGE_BYTES]; /* what the directory last said, or why it was not found */
};

/* Fills a zeroed struct and makes the agent. Close the member even after a failure. */
far_status far_member_open(far_member *member, const far_member_ops *ops, const char *address,
                           const far_weights_options *options);
far_status far_member_start(far_member *member);

/* Stops the thread. Afterwards the caller has all state to itself. */
void far_member_stop(far_member *member);
void far_member_close(far_member *member);

/* Returns from a public call unless the handle, which has a `member`, was made in this process. */
#define FAR_CHECK_MEMBER(handle)                                                                   \
    do {                                                                                           \
        FAR_REQUIRE(handle);                                                                       \
        FAR_TRY(far_fork_check((handle)->member.fork_epoch));                                      \
    } while (0)

/* The rest is called under the lock. */

/* For the member that holds the directory. Draws a key, joins, and serves the invitation at its
 * address. The caller releases `*listener` if that is set, even after a failure. */
far_status far_member_listen(far_member *member, far_listener **listener);

/* Tries once to find the directory, and releases the lock meanwhile. */
void far_member_search(far_member *member);

/* Has the thread call `transfers_ended` after the events that are waiting, and look for the
 * directory soon if the role needs it and it is silent. */
void far_member_wake(far_member *member);

bool far_member_hears_directory(const far_member *member);

/* Loads metadata. A peer that goes unused for some minutes is removed. */
far_status far_member_add_peer(far_member *member, far_bytes metadata, uint64_t *id);
far_status far_member_peer(far_member *member, uint64_t id, far_peer **peer);

/* Seals, posts and frees a message, and returns whether it was posted. Most senders need not look:
 * to the other end a failure is silence, which it has to allow for anyway. */
bool far_member_send(far_member *member, uint64_t id, far_message *message);

/* Sends a message of one number. */
bool far_member_send_number(far_member *member, uint64_t id, far_message_type type,
                            uint64_t number);

/* Sleeps without the lock, for a short while or until far_member_signal. Gives FAR_ERR_TIMEOUT from
 * `until` on, and FAR_ERR_CANCELLED if the program interrupts. */
far_status far_member_wait(far_member *member, uint64_t until);
void far_member_signal(far_member *member);

#endif
