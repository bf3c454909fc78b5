/* Model weights: ranks publish the shards that they hold, and a subscriber pulls any slicing.
 * The rules at the top of <farcopy/farcopy.h> hold here too, except that a failed pull may have
 * moved bytes. docs/weights.md is the guide.
 *
 * Each publisher and subscriber has an agent of its own. Rank 0 of the publishers keeps the
 * *directory*, which says who has what, and admits only those who have its token. */
#ifndef FARCOPY_WEIGHTS_H
#define FARCOPY_WEIGHTS_H

#include <farcopy/farcopy.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct far_publisher far_publisher;
typedef struct far_subscriber far_subscriber;

#define FAR_MAX_DIMENSIONS 64
#define FAR_MAX_TENSOR_NAME 1024             /* bytes in the name of a tensor, or of a type */
#define FAR_MAX_PUBLISHERS 65536             /* ranks */
#define FAR_MAX_LAYOUT (1U << 25)            /* bytes that describe the shards of one process */
#define FAR_MAX_CHECKPOINT_LAYOUT (1U << 28) /* bytes that describe a checkpoint's tensors */
#define FAR_MAX_CHECKPOINT_HEADER 100000000U /* bytes in a safetensors header, or in an index */

/* A box of a global tensor, and the strided view of host or GPU memory that holds it. Each of the
 * four arrays has `dimensions` numbers. All is copied, and the memory must stay mapped until its
 * publisher or subscriber is destroyed. Several shards may have one name. */
typedef struct far_shard {
    size_t size; /* set in the first element of an array */
    const char *name;
    const char *type; /* such as "bfloat16", as NumPy and PyTorch name it; it is only compared */
    uint32_t item_bytes;
    uint32_t dimensions;
    void *address;                /* of the item whose indices in the view are all 0 */
    const uint64_t *shape;        /* of the view; it may be empty */
    const int64_t *strides;       /* in bytes; null: contiguous, with the last index the fastest */
    const uint64_t *global_shape; /* null: the view is the whole tensor */
    const uint64_t *offset;       /* of the box in the tensor; null: all 0 */
} far_shard;

typedef enum far_relay {
    /* Serve other subscribers wherever a later change of the tensors cannot harm them: during the
     * pull, and afterwards from host memory, whose readers verify checksums. */
    FAR_RELAY_SAFE = 0,
    /* Serve them after the pull from any memory, without checksums. The program promises to leave
     * the tensors as they are until its next pull, load or far_subscriber_retract. */
    FAR_RELAY_ALWAYS = 1,
    FAR_RELAY_NEVER = 2,
} far_relay;

typedef struct far_weights_options {
    size_t size;
    const far_agent_options *agent;
    const char *token; /* as for a listener; null: FARCOPY_TOKEN, or else the user's own */

    uint32_t rank;   /* of a publisher */
    uint32_t ranks;  /* how many publish together; 0: one */
    far_relay relay; /* of a subscriber */

    /* If not null, a thread that waits in a pull, a load or a retraction calls this about every
     * 100 ms. Other than 0 ends the wait as its timeout would, but with FAR_ERR_CANCELLED. */
    int (*interrupted)(void *context);
    void *context;
} far_weights_options;

/* ---- Strided views ------------------------------------------------------------------------- */

/* One side of a copy between two arrays of one shape. */
typedef struct far_view {
    uint64_t address;       /* of the item whose indices are all 0 */
    uint64_t file;          /* as in a block */
    const int64_t *strides; /* in bytes; null: contiguous, with the last index the fastest */
} far_view;

/* Pairs the items of two views, as `*count` runs of `to` that are followed by as many of `from`,
 * for far_transfer_create_runs or two lists. Their blocks are as long as both views allow, and go
 * upwards in `to`. Free `*runs` with far_free. */
FAR_API far_status far_views_pair(uint32_t dimensions, const uint64_t *shape, uint64_t item_bytes,
                                  const far_view *to, const far_view *from, far_run **runs,
                                  size_t *count);

/* ---- Publishing ---------------------------------------------------------------------------- */

/* Rank 0 listens at `address`, which is "host:port", where a port of 0 takes any that is free. The
 * other ranks go there in the background, so ranks may start and restart in any order. A version
 * that an earlier rank 0 has known of is not offered again. */
FAR_API far_status far_publisher_create(const char *address, const far_shard *shards, size_t count,
                                        const far_weights_options *options,
                                        far_publisher **publisher);

/* Cuts off whoever still reads. Retract first, to let them finish. */
FAR_API far_status far_publisher_destroy(far_publisher *publisher);

/* Opens the shards to subscribers, as `version`, which is above any that this publisher has used.
 * It waits for nobody. The version exists once all ranks have published it, and until one retracts
 * it or publishes another. Meanwhile the shards must not change. */
FAR_API far_status far_publisher_publish(far_publisher *publisher, uint64_t version);

/* Ends the version. It waits up to `timeout` for the pulls that have begun, but not for one that is
 * silent for 3 s, and then shuts out those that are left. On return, and also after
 * FAR_ERR_CANCELLED, the shards may change: no pull that could see the change will succeed. */
FAR_API far_status far_publisher_retract(far_publisher *publisher, uint64_t timeout);

/* The directory's port. */
FAR_API far_status far_publisher_port(const far_publisher *publisher, uint32_t *port);

/* ---- Subscribing --------------------------------------------------------------------------- */

/* The shards name the boxes that are wanted, and the views that take them. The directory at
 * `address` need not exist yet. With a null address the subscriber can only load checkpoints. */
FAR_API far_status far_subscriber_create(const char *address, const far_shard *shards, size_t count,
                                         const far_weights_options *options,
                                         far_subscriber **subscriber);

FAR_API far_status far_subscriber_destroy(far_subscriber *subscriber);

/* Waits until a version of at least `least` exists, and fills every shard from that one version.
 * `timeout` covers both, and gives FAR_ERR_TIMEOUT. On return nothing writes to the shards. If they
 * hold an earlier version or a checkpoint, it also waits while a rank has been silent for 3 s.
 *
 * Before any byte moves, a tensor or a box that no rank has gives FAR_ERR_NOT_FOUND, and another
 * type or shape, or ranks that disagree, FAR_ERR_MISMATCH. A version that is retracted too early
 * gives FAR_ERR_STALE. After any error, far_subscriber_describe says whether shards have changed.
 * A second pull or load at the same time gives FAR_ERR_BUSY. */
FAR_API far_status far_subscriber_pull(far_subscriber *subscriber, uint64_t least, uint64_t timeout,
                                       uint64_t *version);

/* Works like a pull, for one version alone, so that several subscribers get the same. Once rank 0
 * has retracted or passed that version, it gives FAR_ERR_STALE and does not wait for another. */
FAR_API far_status far_subscriber_pull_exactly(far_subscriber *subscriber, uint64_t version,
                                               uint64_t timeout);

/* Works like a pull, from a safetensors checkpoint. `path` is one file, an index such as
 * model.safetensors.index.json, or a folder, which stands for its one index or else for all of its
 * *.safetensors. A malformed file gives FAR_ERR_METADATA. */
FAR_API far_status far_subscriber_load(far_subscriber *subscriber, const char *path,
                                       uint64_t timeout);

/* Stops serving other subscribers until the next pull. They take the rest from another source. */
FAR_API far_status far_subscriber_retract(far_subscriber *subscriber);

typedef struct far_subscriber_info {
    size_t size;
    int has_version;  /* whether the shards were last filled by a pull that succeeded */
    uint64_t version; /* of that pull */
    int changed;      /* whether the last pull or load may have written to the shards */
    uint64_t bytes;   /* in the shards */

    /* Of the last pull or load. A piece that had to be read again counts again. */
    uint64_t bytes_from_origin; /* the publishers, or the checkpoint */
    uint64_t bytes_from_relays;

    uint64_t plans;     /* made for reading from an origin, in the subscriber's life */
    uint64_t plan_time; /* that the last one took, with reading the publishers' layouts */
} far_subscriber_info;

FAR_API far_status far_subscriber_describe(far_subscriber *subscriber, far_subscriber_info *info);

typedef struct far_tensor_info {
    size_t size;
    char name[FAR_MAX_TENSOR_NAME + 1];
    char type[FAR_MAX_TENSOR_NAME + 1];
    uint32_t dimensions;
    uint64_t shape[FAR_MAX_DIMENSIONS];
} far_tensor_info;

/* Describes the tensor numbered `index`, from 0, of all that the origin of the last pull or load
 * has. Gives FAR_ERR_NOT_FOUND past the last one. A subscriber without shards can so look first. */
FAR_API far_status far_subscriber_tensor(far_subscriber *subscriber, size_t index,
                                         far_tensor_info *info);

#ifdef __cplusplus
}
#endif

#endif
