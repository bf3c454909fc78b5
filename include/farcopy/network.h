/* Between hosts: what each rail is doing, metrics, and the listener that hands out metadata.
 * The rules at the top of <farcopy/farcopy.h> hold here too. */
#ifndef FARCOPY_NETWORK_H
#define FARCOPY_NETWORK_H

#include <farcopy/farcopy.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Rails and metrics --------------------------------------------------------------------- */

/* One network link towards one peer, as the agent that posts the transfers sees it. */
typedef struct far_rail_info {
    size_t size;
    char peer[FAR_MAX_NAME + 1];
    uint64_t incarnation; /* the peer's */
    char path[16];        /* such as "tcp" */
    char name[128];       /* such as "eth0>10.0.0.2" */
    int up;               /* whether it is given chunks now */
    uint64_t bytes;       /* of payload that the peer confirmed */
    uint64_t bytes_in_flight;
    uint64_t speed;    /* estimated, in bytes a second; 0 until there is a sample */
    uint64_t samples;  /* of its speed */
    uint64_t failures; /* how often it went down */
} far_rail_info;

/* Describes the rails towards `peer`, or with null towards every peer. A rail appears once it has
 * first connected. `*count` becomes their number, and the first `capacity` are written. Set `size`
 * in the first element. */
FAR_API far_status far_agent_rails(far_agent *agent, far_peer *peer, far_rail_info *rails,
                                   size_t capacity, size_t *count);

/* The agent's counters and its rails in Prometheus's text format, version 0.0.4. The text ends in
 * a zero byte; free it with far_free. */
FAR_API far_status far_agent_metrics(far_agent *agent, char **text);

/* ---- The listener -------------------------------------------------------------------------- */

/* A listener gives an agent's metadata, by host and port, to whoever has its token.
 *
 * A null or empty `token` stands for the variable FARCOPY_TOKEN, and if that is unset or empty for
 * a random one in ~/.farcopy-token, which is made on first use and which only the user can read.
 * The token never crosses the wire: both ends prove it, and it keys the exchange's encryption. */
typedef struct far_listener far_listener;

#define FAR_MAX_LISTENER_BLOB (1U << 28) /* bytes that are fetched or sent at a time */

enum far_listener_flags {
    FAR_LISTENER_RECEIVES = 1 << 0, /* keeps what far_metadata_send sends, and does not refuse it */
};

typedef struct far_listener_options {
    size_t size;
    const char *host; /* an address or name to bind; null: those of the agent's `interfaces` */
    const char *token;
    uint32_t port;  /* 0: any that is free */
    uint32_t flags; /* far_listener_flags */
} far_listener_options;

/* Starts serving, on a thread of its own. Each request gets metadata that is made at that moment
 * and lists every memory region. */
FAR_API far_status far_listener_create(far_agent *agent, const far_listener_options *options,
                                       far_listener **listener);

/* Stops serving and frees the handle, before or after its agent is destroyed. */
FAR_API far_status far_listener_release(far_listener *listener);

FAR_API far_status far_listener_port(const far_listener *listener, uint32_t *port);

/* From now on serves a copy of these bytes, such as partial metadata. Null goes back to the
 * agent's whole metadata. */
FAR_API far_status far_listener_publish(far_listener *listener, const void *blob, size_t length);

/* Takes the oldest blob that was sent here, waiting up to `timeout`; with none it gives
 * FAR_PENDING. The listener does not look inside: pass it to far_peer_add, and then to far_free. */
FAR_API far_status far_listener_receive(far_listener *listener, uint64_t timeout, void **blob,
                                        size_t *length);

typedef struct far_fetch_options {
    size_t size;
    const char *token;
    uint64_t timeout; /* for the whole exchange; 0: 30 s; or FAR_OFF */
    uint32_t flags;   /* far_fetch_flags */
} far_fetch_options;

enum far_fetch_flags {
    FAR_FETCH_WAIT = 1 << 0, /* while nothing listens there, try again until the timeout */
};

/* Asks the listener at `host`, a name or an IPv4 or IPv6 address, for its blob. Free it with
 * far_free. Gives FAR_ERR_PEER_LOST if nothing listens, and FAR_ERR_AUTH if the tokens differ. */
FAR_API far_status far_metadata_fetch(const char *host, uint32_t port,
                                      const far_fetch_options *options, void **blob,
                                      size_t *length);

/* Sends a blob to that listener, and returns once far_listener_receive can take it. Gives
 * FAR_ERR_PERMISSION if it does not receive, and FAR_ERR_LIMIT while it holds too much unread. */
FAR_API far_status far_metadata_send(const char *host, uint32_t port,
                                     const far_fetch_options *options, const void *blob,
                                     size_t length);

#ifdef __cplusplus
}
#endif

#endif
