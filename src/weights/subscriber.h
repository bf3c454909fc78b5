/* A subscriber: subscriber.c has its calls, and subscription.c the steps of a pull. */
#ifndef FAR_WEIGHTS_SUBSCRIBER_H
#define FAR_WEIGHTS_SUBSCRIBER_H

#include "weights/origin.h"
#include "weights/relay.h"

typedef enum far_subscription_step {
    FAR_SUBSCRIPTION_IDLE,
    FAR_SUBSCRIPTION_WANTING,   /* waits for an offer */
    FAR_SUBSCRIPTION_FETCHING,  /* reads the directory's documents */
    FAR_SUBSCRIPTION_JOINING,   /* waits to be told whom to read from */
    FAR_SUBSCRIPTION_FOLLOWING, /* waits for a relay's export */
    FAR_SUBSCRIPTION_READING,
} far_subscription_step;

/* The relay that a subscriber reads from. */
typedef struct far_upstream {
    uint64_t id; /* or 0 */
    far_bytes message;
    far_source source;
    far_plan plan;
    size_t available; /* pieces */
    bool has_checksums;
} far_upstream;

struct far_subscriber {
    far_member member;
    far_shards shards;
    far_slicing slicing;
    far_origin origin;
    far_pull pull;
    far_relay_state relay;
    far_upstream upstream;
    uint64_t host;      /* a hash of its name */
    uint64_t *expected; /* the upstream relay's checksum of each piece */
    uint64_t *checksums;

    /* Its bytes last came within the host and without checksums, so serving them spares nothing. */
    bool is_near;

    bool has_weights; /* the shards hold a whole version, or a checkpoint */
    bool busy;        /* a caller is in a pull or a load */
    far_subscription_step step;
    far_error outcome;
    far_subscriber_info info;

    /* Of the pull that is under way. */
    bool loads; /* from a checkpoint */
    uint64_t serial;
    uint64_t least;
    uint64_t most;
    uint64_t edition;
    uint64_t version;
    uint64_t request;
    uint64_t heard_at; /* the tick when whoever is waited for last spoke */
    unsigned silent_relays;
    far_error origin_error; /* the first failure of a publisher */
};

extern const far_member_ops far_subscription_ops;

/* Each of these is called under the lock. The first two begin a subscription, which is over when
 * the step is IDLE again, with its result in `outcome`. A load has its origin already. */
void far_subscription_pull(far_subscriber *self, uint64_t least, uint64_t most);
void far_subscription_load(far_subscriber *self);

/* Ends the subscription. A status other than FAR_OK comes with this thread's message. */
void far_subscription_end(far_subscriber *self, far_status status);

/* Stops serving, and tells the directory. */
void far_subscription_withdraw(far_subscriber *self);

#endif
