#include "weights/directory.h"

#include "weights/chain.h"

#include <stdlib.h>

/* A subscriber that is silent for a minute is forgotten. A rank is not, since its memory may be
 * readable while it is stopped. */
#define FORGET_TICKS 120U

typedef struct rank_state {
    uint64_t id; /* 0 until it has come */
    far_bytes layout;
    far_bytes export;
    uint64_t version;
    enum { NEW, PUBLISHED, RETRACTING, IDLE } state;
} rank_state;

/* What subscribers read from the directory's memory, so that it need not send each a copy. */
typedef struct document {
    uint8_t *bytes;
    size_t length;
    far_region *region;
} document;

struct far_directory {
    far_member *member;
    far_listener *listener;
    far_table clients; /* by id */
    uint64_t counter;  /* for editions and generations; it starts at a random number */
    uint64_t joins;

    uint32_t rank_count;
    uint32_t published_count;
    uint32_t retracting_count;
    uint64_t dissenter; /* a publisher that counts the ranks differently */
    uint64_t dissenting_rank;
    far_error dissent;

    /* The version that exists. Its documents stay until the next one replaces them. */
    uint64_t edition;    /* or 0 */
    uint64_t generation; /* of the layouts, or 0 if one has changed */
    document layouts;    /* the number of ranks, and each one's layout */
    document exports;    /* each rank's export, sealed */

    rank_state ranks[];
};

#define EACH_CLIENT(client, directory)                                                             \
    far_client *client;                                                                            \
    for (size_t position = 0; ((client) = far_table_next(&(directory)->clients, &position));)

static uint64_t next_number(far_directory *self)
{
    return ++self->counter ? self->counter : ++self->counter;
}

/* Sends `status` with this thread's message. */
static void refuse(far_directory *self, far_client *client, far_status status)
{
    far_message message = far_message_begin(FAR_WEIGHTS_REFUSAL);
    far_message_number(&message, client->wanting);
    far_message_number(&message, status);
    far_message_text(&message, far_last_error());
    if (far_member_send(self->member, client->id, &message))
        client->wanting = 0;
}

/* ---- Versions ---- */

static void clear_document(document *old)
{
    if (old->region)
        (void)far_region_deregister(old->region); /* fails only in a forked child */
    free(old->bytes);
    *old = (document){0};
}

/* Takes the message's bytes, even if it fails. */
static far_status replace_document(far_directory *self, document *old, far_message *content)
{
    far_region_options options = {.size = sizeof options, .flags = FAR_REGION_NO_REMOTE_WRITE};
    clear_document(old);
    *old = (document){content->bytes, content->length, NULL};
    FAR_TRY(far_error_raise(&content->error));
    return far_region_register(self->member->agent, old->bytes, old->length, &options,
                               &old->region);
}

static far_status write_documents(far_directory *self)
{
    if (!self->generation) {
        far_message layouts = {0};
        far_message_number(&layouts, self->rank_count);
        for (uint32_t i = 0; i < self->rank_count; i++)
            far_message_field(&layouts, self->ranks[i].layout.at, self->ranks[i].layout.length);
        FAR_TRY(replace_document(self, &self->layouts, &layouts));
        self->generation = next_number(self);
    }
    far_message exports = {0};
    for (uint32_t i = 0; i < self->rank_count; i++)
        far_message_raw(&exports, self->ranks[i].export.at, self->ranks[i].export.length);
    far_error_keep(&exports.error, far_message_seal(&exports, self->member->key));
    return replace_document(self, &self->exports, &exports);
}

static void write_block(far_message *message, const document *place)
{
    far_region_info info = FAR_INIT(info);
    (void)far_region_describe(place->region, &info); /* fails only in a forked child */
    far_message_number(message, info.address);
    far_message_number(message, info.length);
    far_message_number(message, info.key);
}

/* The first rank that may have died since it published, or the number of ranks. */
static uint32_t find_silent_rank(const far_directory *self)
{
    for (uint32_t rank = 1; rank < self->rank_count; rank++) {
        const far_client *client = far_table_get(&self->clients, self->ranks[rank].id);
        if (!client || !far_client_is_heard(client, self->member->ticks))
            return rank;
    }
    return self->rank_count;
}

/* Rank 0 lives as long as the directory, so its versions only rise. */
static far_status check_still_to_come(const far_directory *self, uint64_t version)
{
    const rank_state *first = self->ranks;
    if (first->state == NEW || first->version < version ||
        (first->version == version && first->state == PUBLISHED))
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_STALE, "version %" PRIu64 " is over: rank 0 has %s version %" PRIu64,
                    version, first->state == PUBLISHED ? "published" : "retracted", first->version);
}

/* From an offer on, a rank that retracts waits for this subscriber. */
static void answer_want(far_directory *self, far_client *client)
{
    if (!client->wanting)
        return;
    far_status status = !self->edition && self->dissenter ? far_error_raise(&self->dissent)
                                                          : check_still_to_come(self, client->most);
    if (status != FAR_OK) {
        refuse(self, client, status);
        return;
    }
    if (!self->edition || self->ranks[0].version < client->least ||
        (client->has_weights && find_silent_rank(self) < self->rank_count))
        return;
    far_region *regions[] = {self->layouts.region, self->exports.region};
    far_message message = far_message_begin(FAR_WEIGHTS_OFFER);
    far_message_number(&message, client->wanting);
    far_message_number(&message, self->edition);
    far_message_number(&message, self->ranks[0].version);
    far_message_number(&message, self->generation);
    far_message_metadata(&message, self->member->agent, regions, FAR_COUNT(regions));
    write_block(&message, &self->exports);
    write_block(&message, &self->layouts);
    if (!far_member_send(self->member, client->id, &message))
        return; /* its next ping has this tried again */
    client->wanting = 0;
    client->flags |= FAR_WEIGHTS_PULLING;
}

static void answer_wants(far_directory *self)
{
    EACH_CLIENT(client, self)
    answer_want(self, client);
}

/* The first rank that keeps a version from existing, or the number of ranks. */
static uint32_t find_straggler(const far_directory *self)
{
    uint32_t rank = 0;
    while (rank < self->rank_count && self->ranks[rank].state == PUBLISHED &&
           self->ranks[rank].version == self->ranks[0].version)
        rank++;
    return rank;
}

static void open_edition(far_directory *self)
{
    if (self->edition || self->published_count < self->rank_count ||
        find_straggler(self) < self->rank_count)
        return;
    if (write_documents(self) != FAR_OK) {
        far_log(FAR_LOG_ERROR, "weights: cannot offer a version yet: %s", far_last_error());
        return;
    }
    self->edition = next_number(self);
    self->dissenter = 0;
    answer_wants(self);
}

/* Any change of a rank's state ends the edition. */
static void set_state(far_directory *self, rank_state *rank, unsigned state)
{
    self->published_count += (uint32_t)((state == PUBLISHED) - (rank->state == PUBLISHED));
    self->retracting_count += (uint32_t)((state == RETRACTING) - (rank->state == RETRACTING));
    rank->state = state;
    self->edition = 0;
}

static void release_retractions(far_directory *self)
{
    if (!self->retracting_count)
        return;
    EACH_CLIENT(client, self)
    if (far_client_is_pulling(client, self->member->ticks))
        return;
    for (rank_state *rank = self->ranks; rank < self->ranks + self->rank_count; rank++)
        if (rank->state == RETRACTING &&
            far_member_send_number(self->member, rank->id, FAR_WEIGHTS_DRAINED, rank->version))
            set_state(self, rank, IDLE);
}

static void describe_version(const far_directory *self, char *text, size_t size)
{
    uint32_t late = find_straggler(self);
    const rank_state *rank = &self->ranks[late % self->rank_count];
    uint32_t silent = late == self->rank_count ? find_silent_rank(self) : self->rank_count;
    if (silent < self->rank_count)
        (void)snprintf(text, size, "rank %" PRIu32 " has fallen silent with version %" PRIu64,
                       silent, rank->version);
    else if (late == self->rank_count)
        (void)snprintf(text, size, "the publishers have version %" PRIu64, rank->version);
    else if (!rank->id)
        (void)snprintf(text, size, "rank %" PRIu32 " of %" PRIu32 " has not come", late,
                       self->rank_count);
    else if (rank->state != PUBLISHED)
        (void)snprintf(text, size, "rank %" PRIu32 " has nothing published", late);
    else
        (void)snprintf(text, size,
                       "rank 0 has version %" PRIu64 ", and rank %" PRIu32 " version %" PRIu64,
                       self->ranks[0].version, late, rank->version);
}

static void send_pong(far_directory *self, const far_client *client)
{
    char text[128] = "";
    if (client->wanting)
        describe_version(self, text, sizeof text);
    far_message message = far_message_begin(FAR_WEIGHTS_PONG);
    far_message_number(&message, 0);
    far_message_text(&message, text);
    far_member_send(self->member, client->id, &message);
}

/* ---- Publishers ---- */

static void vacate(far_directory *self, far_client *client)
{
    rank_state *rank = &self->ranks[client->rank];
    set_state(self, rank, IDLE);
    rank->id = 0;
    client->rank = FAR_NO_RANK;
}

static far_status explain_replacement(uint64_t rank)
{
    return FAR_FAIL(FAR_ERR_MISMATCH, "another process has come as rank %" PRIu64, rank);
}

/* A rank that comes again has restarted, so the newcomer takes the place. But one that was with an
 * earlier directory is the older of the two. */
static far_status take_layout(far_directory *self, far_client *client, far_reader *fields)
{
    uint64_t number = far_read_word(fields);
    uint64_t count = far_read_word(fields);
    bool returns = far_read_word(fields);
    far_bytes layout = far_read_field(fields);
    if (fields->failed || number >= count || client->rank != FAR_NO_RANK)
        return FAR_OK;
    if (count != self->rank_count) {
        far_error_keep(&self->dissent, FAR_FAIL(FAR_ERR_MISMATCH,
                                                "the ranks disagree on their number: it is %" PRIu32
                                                " for rank 0, and %" PRIu64 " for rank %" PRIu64,
                                                self->rank_count, count, number));
        self->dissenter = client->id;
        self->dissenting_rank = number;
        answer_wants(self);
        return far_error_raise(&self->dissent);
    }
    rank_state *rank = &self->ranks[number];
    if (client->replaced || (returns && rank->id) || (!number && client->id != self->member->id))
        return explain_replacement(number);

    far_client *earlier = far_table_get(&self->clients, rank->id);
    if (earlier) {
        vacate(self, earlier);
        earlier->replaced = true;
        refuse(self, earlier, explain_replacement(number));
    }
    FAR_TRY(far_bytes_keep(&rank->layout, layout));
    rank->id = client->id;
    client->rank = (uint32_t)number;
    self->generation = 0;
    if (number == self->dissenting_rank)
        self->dissenter = 0;
    return FAR_OK;
}

static far_status take_export(far_directory *self, rank_state *rank, far_reader *fields)
{
    uint64_t version = far_read_word(fields);
    if (rank->state == PUBLISHED && rank->version == version)
        return FAR_OK;
    set_state(self, rank, IDLE);
    FAR_TRY(far_bytes_keep(&rank->export, (far_bytes){fields->at, fields->left}));
    rank->version = version;
    set_state(self, rank, PUBLISHED);
    far_member_send_number(self->member, rank->id, FAR_WEIGHTS_NOTED, version);
    open_edition(self);
    return FAR_OK;
}

/* ---- Subscribers ---- */

/* A second JOIN for one pull says that its relay has failed. */
static void join(far_directory *self, far_client *client, far_reader *fields)
{
    uint64_t request = far_read_word(fields);
    uint64_t serial = far_read_word(fields);
    uint64_t edition = far_read_word(fields);
    uint64_t flags = far_read_word(fields);
    uint64_t host = far_read_word(fields);
    const uint8_t *signature = far_read_bytes(fields, sizeof client->signature);
    if (!signature)
        return;
    if (serial != client->serial) {
        client->serial = serial;
        client->order = ++self->joins;
        client->suspect = false;
        client->relay = client->readers[0] = client->readers[1] = 0;
    }
    client->edition = edition;
    client->flags = flags & ~(uint64_t)FAR_WEIGHTS_ANY_RELAY;
    client->host = host;
    memcpy(client->signature, signature, sizeof client->signature);

    const far_client *relay = far_chain_attach(&self->clients, client, self->member->ticks,
                                               flags & FAR_WEIGHTS_ANY_RELAY);
    far_message message = far_message_begin(FAR_WEIGHTS_SOURCE);
    far_message_number(&message, request);
    far_message_number(&message, relay ? relay->serial : 0);
    far_message_field(&message, relay ? relay->metadata.at : NULL,
                      relay ? relay->metadata.length : 0);
    far_member_send(self->member, client->id, &message);
}

/* ---- Messages ---- */

static far_status greet(far_directory *self, uint64_t sender, far_bytes metadata)
{
    uint64_t id = 0;
    FAR_TRY(far_member_add_peer(self->member, metadata, &id));
    FAR_TRY(far_table_reserve(&self->clients, 1));
    far_client *client = far_table_get(&self->clients, sender);
    if (!client) {
        if (!(client = malloc(sizeof *client)))
            return FAR_FAIL_MEMORY("a member");
        *client = (far_client){.id = sender, .rank = FAR_NO_RANK};
        FAR_TRY(far_table_put(&self->clients, sender, client)); /* has room */
    }
    client->heard_at = self->member->ticks;
    return far_bytes_keep(&client->metadata, metadata);
}

static void forget(far_directory *self, far_client *client)
{
    if (client->rank != FAR_NO_RANK)
        vacate(self, client);
    if (self->dissenter == client->id)
        self->dissenter = 0;
    far_table_remove(&self->clients, client->id);
    far_bytes_free(&client->metadata);
    free(client);
}

static far_status serve(far_directory *self, far_client *client, far_message_type type,
                        far_reader *fields)
{
    rank_state *rank = client->rank == FAR_NO_RANK ? NULL : &self->ranks[client->rank];
    if (type == FAR_WEIGHTS_PING) {
        answer_want(self, client);
        send_pong(self, client);
    } else if (type == FAR_WEIGHTS_BYE) {
        forget(self, client);
    } else if (type == FAR_WEIGHTS_LAYOUT) {
        return take_layout(self, client, fields);
    } else if (type == FAR_WEIGHTS_PUBLISH && rank) {
        return take_export(self, rank, fields);
    } else if (type == FAR_WEIGHTS_RETRACT && rank) {
        rank->version = far_read_word(fields);
        set_state(self, rank, RETRACTING);
    } else if (type == FAR_WEIGHTS_WANT) {
        client->wanting = far_read_word(fields);
        client->least = far_read_word(fields);
        client->most = far_read_word(fields);
        client->has_weights = far_read_word(fields);
        client->flags &= ~(uint64_t)FAR_WEIGHTS_PULLING;
        answer_want(self, client);
        if (client->wanting)
            send_pong(self, client);
    } else if (type == FAR_WEIGHTS_JOIN) {
        join(self, client, fields);
    } else if (type == FAR_WEIGHTS_STATE) {
        client->flags = far_read_word(fields);
        client->wanting = 0;
    }
    return FAR_OK;
}

/* A member that is not known gets no answer, and so greets the directory again. */
void far_directory_receive(far_directory *directory, uint64_t sender, far_message_type type,
                           far_reader *fields)
{
    if (type == FAR_WEIGHTS_HELLO && greet(directory, sender, far_read_field(fields)) != FAR_OK)
        far_log(FAR_LOG_WARN, "weights: cannot admit a member: %s", far_last_error());
    far_client *client = far_table_get(&directory->clients, sender);
    if (!client)
        return;
    client->heard_at = directory->member->ticks;
    far_status status = serve(directory, client, type, fields);
    if (status != FAR_OK)
        refuse(directory, client, status);
    if (type != FAR_WEIGHTS_PING)
        release_retractions(directory);
}

void far_directory_tick(far_directory *directory)
{
    open_edition(directory);
    release_retractions(directory);
    /* Removing a client may move another in the table, which is then seen at a later tick. */
    EACH_CLIENT(client, directory)
    if (client->rank == FAR_NO_RANK && directory->member->ticks - client->heard_at > FORGET_TICKS)
        forget(directory, client);
}

/* ---- Life ---- */

far_status far_directory_create(far_member *member, uint32_t ranks, far_directory **directory)
{
    far_directory *self = *directory = calloc(1, sizeof *self + ranks * sizeof *self->ranks);
    if (!self)
        return FAR_FAIL_MEMORY("the directory");
    self->member = member;
    self->rank_count = ranks;
    FAR_TRY(far_random(&self->counter, sizeof self->counter));
    return far_member_listen(member, &self->listener);
}

void far_directory_destroy(far_directory *directory)
{
    if (directory->listener)
        (void)far_listener_release(directory->listener); /* fails only in a forked child */
    EACH_CLIENT(client, directory)
    {
        if (far_client_is_heard(client, directory->member->ticks))
            far_member_send_number(directory->member, client->id, FAR_WEIGHTS_CLOSING, 0);
        far_bytes_free(&client->metadata);
        free(client);
    }
    far_table_clear(&directory->clients);
    for (uint32_t i = 0; i < directory->rank_count; i++) {
        far_bytes_free(&directory->ranks[i].layout);
        far_bytes_free(&directory->ranks[i].export);
    }
    clear_document(&directory->layouts);
    clear_document(&directory->exports);
    free(directory);
}
