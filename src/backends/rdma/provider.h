/* A provider is the part of an RDMA path that speaks to one library: verbs/ or ofi/. It opens
 * ports, registers memory, makes connections, and posts and reaps work. All else is shared: the
 * choice of ports, pinning, keys, probes, retries, fences, staging and messages.
 *
 * The shared code relies on no order between requests, and cancels none. Each promise rests on one
 * duty of the provider:
 *
 * Done means every byte. Work is reaped only once its bytes are in their memory, at either end.
 *     verbs: the work's flushes follow its other requests on one queue pair.
 *     ofi:   FI_DELIVERY_COMPLETE, with a count of every request's completion.
 *
 * An end is an end. After `destroy` the card touches no local memory for the connection.
 *     verbs: the queue pairs are destroyed.
 *     ofi:   the requests have drained, or the endpoint is closed. In that case the work of the
 *            endpoint's other connections is reaped as FAR_RDMA_REFUSED, and is retried.
 *
 * No late write. A write that was not reaped is retried, and a revocation returns, only after the
 * owner's `destroy` of its end.
 *     verbs: the owner's queue pairs are destroyed.
 *     ofi:   the owner closes the endpoint that the peer writes to. Or `destroy` returns false, and
 *            the shared code closes every registration of the port whose key a peer has had.
 *
 * The owner can shut the door. After `deregister` no access passes through the key.
 *     verbs: ibv_dereg_mr.
 *     ofi:   fi_close, with the library's cache of registrations turned off.
 *
 * Old keys open nothing. An initiator keeps a key as long as the connection for which it asked, and
 * is not told when the key is withdrawn. So while a connection that was accepted before a
 * `deregister` exists, that key and address together must open no other registration.
 *     verbs: each registration has addresses that no other has had.
 *     ofi:   keys are counted up; or where the card picks them, one that recurs is not handed out.
 *
 * Nothing waits for ever. Work that is never reaped needs nothing from the provider: the shared
 * code destroys a connection on which nothing has ended for somewhat more than `timeout`. */
#ifndef FAR_RDMA_PROVIDER_H
#define FAR_RDMA_PROVIDER_H

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/loop.h>

#define FAR_RDMA_PORTS 32           /* so that a set of ports is one word */
#define FAR_RDMA_ENDPOINT_BYTES 256 /* the most that one end of a connection tells the other */
#define FAR_RDMA_MOST_REQUESTS 1024 /* in one piece of work; urgent work has a quarter of it */
#define FAR_RDMA_MESSAGE_SLOTS 16   /* the most sends, and receives, that are posted at a time */
#define FAR_RDMA_LEAST_PIECE_BITS 20
#define FAR_RDMA_MOST_PIECE_BITS 62

/* ---- Ports --------------------------------------------------------------------------------- */

/* What the metadata says of a port. It only serves to pair ports: an address for packets is
 * exchanged with each connection, because it may change. */
typedef struct far_rdma_address {
    char name[32];       /* such as "mlx5_0:1" */
    uint64_t fabric;     /* ports whose numbers differ here cannot reach each other */
    uint8_t network[16]; /* an IPv6 or mapped IPv4 address, or zeros */
    uint8_t ordinal;     /* its place among the host's ports, counting those that are down */
    uint8_t piece_bits;  /* one registration has at most 2^piece_bits bytes */
} far_rdma_address;

/* The provider's own struct for a port begins with this one. */
typedef struct far_rdma_port {
    far_rdma_address address;
    char device[256]; /* the card's PCI device in sysfs, or a link to it; may be empty */
    char detail[64];  /* for `farcopy info`, such as "RoCE, GID 3" */
    uint64_t timeout; /* after which a silent link counts as broken */

    /* The provider may change these two from any thread, and then defers `changed` on the agent's
     * loop. It counts `moves` up when the port's present connections have stopped working. */
    atomic_bool down;
    _Atomic uint32_t moves;
    far_task *changed; /* the shared code sets this before it calls `watch` */
} far_rdma_port;

/* ---- Memory -------------------------------------------------------------------------------- */

enum far_rdma_access {
    FAR_RDMA_LOCAL_WRITE = 1 << 0,
    FAR_RDMA_REMOTE_READ = 1 << 1,
    FAR_RDMA_REMOTE_WRITE = 1 << 2, /* comes only with FAR_RDMA_LOCAL_WRITE */
};

typedef struct far_rdma_range {
    uint64_t address; /* with any alignment; remote access is to be exact to the byte */
    uint64_t length;
    int device; /* the GPU that holds the memory, or -1 */
    unsigned access;
} far_rdma_range;

/* How a request names a byte. Adding n to the address names the byte n further on. A remote address
 * may be an offset, and a local key may be a descriptor. */
typedef struct far_rdma_place {
    uint64_t address;
    uint64_t key;
} far_rdma_place;

typedef struct far_rdma_memory {
    far_rdma_place local; /* of the range's first byte */
    far_rdma_place remote;
    void *handle;
    bool unclaimed; /* set before `deregister` if no peer is using the key, or will use it again */
} far_rdma_memory;

/* The kernel gives ENOMEM both at the limit on locked memory and when the card's tables are full.
 * Returns FAR_ERR_LIMIT if this process has such a limit, and otherwise FAR_ERR_NO_MEMORY. */
far_status far_rdma_status_of_enomem(void);

/* ---- Work ---------------------------------------------------------------------------------- */

typedef enum far_rdma_verb {
    FAR_RDMA_READ,
    FAR_RDMA_WRITE,
    FAR_RDMA_SEND, /* this and the next have one request, without a remote place */
    FAR_RDMA_RECEIVE,
} far_rdma_verb;

typedef enum far_rdma_result {
    FAR_RDMA_DONE,
    FAR_RDMA_REFUSED, /* the owner's card did not accept a key */
    FAR_RDMA_FAULT,   /* this card could not use the local memory, and a retry would not help */
    FAR_RDMA_BROKEN,  /* any other failure */
} far_rdma_result;

typedef struct far_rdma_request {
    far_rdma_place local;
    far_rdma_place remote;
    uint32_t length; /* from 1 byte to 512 KiB */
} far_rdma_request;

/* Requests that end together. The work and its array stay as they are until the work is reaped, or
 * its connection is destroyed. */
typedef struct far_rdma_work {
    far_rdma_verb verb;
    bool urgent; /* it should not queue behind other work */
    far_rdma_request *requests;
    uint32_t count;

    /* This many requests of one byte follow the others, and go the other way. Each reads a device
     * that the work has written to, and so waits on the bus for those writes. A provider whose work
     * ends only on delivery ignores them. */
    uint32_t flushes;

    /* The provider sets these. */
    far_rdma_result result;
    uint32_t received; /* the length of the message, for FAR_RDMA_RECEIVE */
    union {
        void *pointer;
        uint64_t number;
    } scratch[4];
} far_rdma_work;

/* ---- Connections --------------------------------------------------------------------------- */

/* One end of a way between two ports. The provider defines the struct. It may be a set of queue
 * pairs, or a peer's address on an endpoint that many connections share. */
typedef struct far_rdma_connection far_rdma_connection;

typedef struct far_rdma_shape {
    bool messages;      /* both ends send and receive, and the only other work is the probe */
    bool small_packets; /* on the last try, only small requests got through */
    far_task *wake;     /* see `arm` */
} far_rdma_shape;

/* The entries down to `destroy` may block. They run on any thread but the agent's loop, several at
 * once. The last three must not block. Calls on one connection never overlap. `close` and
 * `deregister` leave this thread's error message as it is. */
typedef struct far_rdma_provider {
    const char *name;      /* of the backend and of its path */
    bool carries_messages; /* without that, notifications and calls take the control channel */

    /* Opens from 1 to FAR_RDMA_PORTS working ports, or fails as a backend's `open` does. `*count`
     * is 0 at first, and the caller closes the ports that it counts, even if the call fails.
     * `index` is for far_backend_options. */
    far_status (*open)(far_agent *agent, unsigned index, far_rdma_port **ports, size_t *count);

    /* Optional. Begins to watch the port's descriptors on the agent's loop. */
    far_status (*watch)(far_rdma_port *port);

    /* The port has no registration or connection left. It defers no task after this. The first port
     * is closed last, so it may own what the others share. */
    void (*close)(far_rdma_port *port);

    /* Gives FAR_ERR_UNSUPPORTED for memory that the card cannot reach, FAR_ERR_LIMIT at the limit
     * on locked memory, and FAR_ERR_NO_MEMORY if the card has no room. Only the first is taken to
     * last: after any other error the memory is tried again. */
    far_status (*register_memory)(far_rdma_port *port, const far_rdma_range *range,
                                  far_rdma_memory *memory);
    void (*deregister)(far_rdma_port *port, const far_rdma_memory *memory);

    /* The initiator creates its end with a null `theirs`. The owner then creates its own, which is
     * connected at once and is called accepted, and the initiator connects. Each `ours` is the
     * other end's `theirs`, which is untrusted. A connection that was stored is destroyed by the
     * caller, even if the call fails. Creating lacks room as `register_memory` does. */
    far_status (*create)(far_rdma_port *port, const far_rdma_shape *shape, const far_reader *theirs,
                         far_writer *ours, far_rdma_connection **connection);
    far_status (*connect)(far_rdma_connection *connection, far_reader theirs);

    /* Optional, and called before an initiator's end is destroyed. Returns whether every request
     * has come to its end, even those of work that failed or was not reaped. */
    bool (*drain)(far_rdma_connection *connection);

    /* Forgets the work that was not reaped, and defers `wake` no more. `drained` says that nothing
     * of the initiator's is under way, and that it will post nothing more. Returns false if the
     * initiator could still reach memory through this end, which is then an accepted one. */
    bool (*destroy)(far_rdma_connection *connection, bool drained);

    /* Optional, and it must not block. Returns whether the provider has had to close an accepted
     * end by itself. The initiator then makes a new connection, and counts no failure. */
    bool (*was_closed)(far_rdma_connection *connection);

    /* Takes all of the work, or gives FAR_PENDING and takes none until other work has been reaped.
     * After an error any part of it may have been posted, and the connection is destroyed. */
    far_status (*post)(far_rdma_connection *connection, far_rdma_work *work);

    /* Returns work that has ended, in any order, or null. After a result other than FAR_RDMA_DONE,
     * which comes with this thread's message, the connection is destroyed. So such work may be
     * returned while some of its requests are still under way. */
    far_rdma_work *(*reap)(far_rdma_connection *connection);

    /* Has `wake` deferred on the agent's loop when work next ends; it may also be deferred without
     * cause. The caller reaps once more after arming. An accepted connection without messages is
     * never armed or reaped, so a library that needs polling to serve peers must be polled by its
     * provider. */
    void (*arm)(far_rdma_connection *connection);
} far_rdma_provider;

#endif
