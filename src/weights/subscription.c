/* The steps of a pull. Whatever source fails, the pull goes on from the last piece that has landed,
 * with another source of the same edition. */
#include "weights/subscriber.h"

/* A relay is given up sooner than a publisher, since there is always another source. */
#define RELAY_TIMEOUT (5 * FAR_SECOND)

/* After so many silent relays the fault is likely here, and the publishers are asked instead. */
enum { MOST_SILENT_RELAYS = 3 };

static far_subscriber *subscriber_of(far_member *member)
{
    return FAR_CONTAINER(member, far_subscriber, member);
}

static uint64_t flags_of(const far_subscriber *self)
{
    return (self->step > FAR_SUBSCRIPTION_WANTING && !self->loads ? FAR_WEIGHTS_PULLING : 0U) |
           (self->shards.is_exported ? FAR_WEIGHTS_SERVING : 0U);
}

static void report_state(far_subscriber *self)
{
    if (self->member.heard_at)
        far_member_send_number(&self->member, self->member.directory, FAR_WEIGHTS_STATE,
                               flags_of(self));
}

void far_subscription_withdraw(far_subscriber *self)
{
    if (!self->shards.is_exported)
        return;
    far_relay_withdraw(&self->relay);
    report_state(self);
}

static void stop_reading(far_subscriber *self)
{
    far_pull_stop(&self->pull);
    far_plan_clear(&self->upstream.plan);
    far_bytes_free(&self->upstream.message);
    self->upstream = (far_upstream){0};
}

void far_subscription_end(far_subscriber *self, far_status status)
{
    far_error_keep(&self->outcome, status);
    stop_reading(self);
    far_origin_end_version(&self->origin);
    self->info.changed = self->pull.changed;
    if (self->pull.changed || status == FAR_OK) {
        self->has_weights = status == FAR_OK;
        self->info.has_version = status == FAR_OK && !self->loads;
        self->info.version = self->info.has_version ? self->version : 0;
    }
    /* From here on the program may change the shards, which only checksums would reveal. */
    bool may_serve = self->relay.checksums || self->member.options.relay == FAR_RELAY_ALWAYS;
    if (self->step >= FAR_SUBSCRIPTION_JOINING && (status != FAR_OK || !may_serve))
        far_relay_withdraw(&self->relay);
    self->step = FAR_SUBSCRIPTION_IDLE;
    report_state(self);
    far_member_signal(&self->member);
}

/* ---- Choosing a source ---- */

static void read_pieces(far_subscriber *self);

static void begin_reading(far_subscriber *self, const far_plan *plan, far_source *sources)
{
    self->pull.plan = plan;
    self->pull.sources = sources;
    self->pull.timeout = self->upstream.id ? RELAY_TIMEOUT : 0;
    self->step = FAR_SUBSCRIPTION_READING;
    read_pieces(self);
}

static void read_from_origin(far_subscriber *self)
{
    far_status status = far_origin_plan(&self->origin, &self->slicing, self->pull.landed);
    if (status == FAR_OK)
        begin_reading(self, &self->origin.plan, self->origin.sources);
    else if (self->origin_error.status != FAR_OK)
        far_subscription_end(self, far_error_raise(&self->origin_error));
    else
        far_subscription_end(self, status);
}

/* Asks the directory for a relay. Its silence, like its answer that there is none, leads to the
 * publishers. */
static void join(far_subscriber *self)
{
    far_member *member = &self->member;
    self->step = FAR_SUBSCRIPTION_JOINING;
    self->heard_at = member->ticks;
    self->request++;
    if (!member->heard_at || self->silent_relays == MOST_SILENT_RELAYS) {
        read_from_origin(self);
        return;
    }
    bool needs_relay = self->origin_error.status != FAR_OK && !self->origin.plan.pieces;
    far_message message = far_message_begin(FAR_WEIGHTS_JOIN);
    far_message_number(&message, self->request);
    far_message_number(&message, self->serial);
    far_message_number(&message, self->edition);
    far_message_number(&message, flags_of(self) | (needs_relay ? FAR_WEIGHTS_ANY_RELAY : 0U));
    far_message_number(&message, self->host);
    far_message_raw(&message, self->slicing.signature, sizeof self->slicing.signature);
    far_member_send(member, member->directory, &message);
}

static void leave_relay(far_subscriber *self, far_status status)
{
    far_log(FAR_LOG_INFO, "weights: leaving a relay after %zu of %zu pieces: %s", self->pull.landed,
            self->slicing.piece_count, far_last_error());
    self->silent_relays += status == FAR_ERR_TIMEOUT;
    stop_reading(self);
    join(self);
}

static far_status explain_publisher(const far_subscriber *self, far_status status)
{
    uint32_t rank = self->pull.failed_source;
    if (status == FAR_ERR_STALE)
        return FAR_FAIL(status,
                        "rank %" PRIu32 " ended version %" PRIu64 " before the pull had (%s)", rank,
                        self->version, far_last_error());
    return far_fail(status, "reading version %" PRIu64 " from rank %" PRIu32 ": %s", self->version,
                    rank, far_last_error());
}

/* Other ranks may hold the same boxes. If they do not, a relay may. */
static void leave_publisher(far_subscriber *self, far_status status)
{
    status = explain_publisher(self, status);
    far_log(FAR_LOG_INFO, "weights: %s", far_last_error());
    if (self->origin_error.status == FAR_OK)
        far_error_keep(&self->origin_error, status);
    stop_reading(self);
    far_origin_fail(&self->origin, self->pull.failed_source);
    (void)far_origin_plan(&self->origin, &self->slicing, self->pull.landed); /* join looks */
    join(self);
}

/* ---- Reading ---- */

/* The first piece shows where the bytes come from. Checksums take a pass over the memory, which is
 * worth it only where serving the bytes later spares a network. */
static void choose_how_to_serve(far_subscriber *self, const far_pull_receipt *receipt)
{
    if (self->loads || self->member.options.relay != FAR_RELAY_SAFE || self->shards.on_gpu)
        return;
    self->is_near = !receipt->over_network && !self->upstream.has_checksums;
    self->relay.checksums = !self->is_near && self->shards.is_exported ? self->checksums : NULL;
    if (self->is_near)
        far_subscription_withdraw(self);
}

static far_status accept_piece(far_subscriber *self, const far_pull_receipt *receipt)
{
    size_t piece = self->pull.landed;
    *(self->upstream.id ? &self->info.bytes_from_relays : &self->info.bytes_from_origin) +=
        receipt->bytes;
    if (!piece)
        choose_how_to_serve(self, receipt);
    if (self->upstream.has_checksums || self->relay.checksums)
        self->checksums[piece] = far_slicing_checksum(&self->slicing, piece);
    if (self->upstream.has_checksums && self->checksums[piece] != self->expected[piece])
        return FAR_FAIL(FAR_ERR_STALE, "its program has changed its tensors");
    self->relay.landed = ++self->pull.landed;
    far_relay_report(&self->relay);
    return FAR_OK;
}

/* Gives FAR_PENDING while pieces are left. */
static far_status advance(far_subscriber *self)
{
    size_t count = self->slicing.piece_count;
    while (self->pull.landed < count) {
        far_pull_receipt receipt;
        FAR_TRY(far_pull_start(&self->pull, self->upstream.id ? self->upstream.available : count));
        FAR_TRY(far_pull_complete(&self->pull, &receipt));
        FAR_TRY(accept_piece(self, &receipt));
        /* Where the bytes come faster than this thread takes them, it has other duties too. */
        if (self->pull.landed % FAR_PULL_WINDOW == 0 && self->pull.landed < count) {
            far_member_wake(&self->member);
            return FAR_PENDING;
        }
    }
    return FAR_OK;
}

static void read_pieces(far_subscriber *self)
{
    far_status status = advance(self);
    if (status == FAR_PENDING)
        return;
    if (status == FAR_OK || self->loads)
        far_subscription_end(self, status);
    else if (self->upstream.id)
        leave_relay(self, status);
    else
        leave_publisher(self, status);
}

/* ---- Finding a version ---- */

static void want(far_subscriber *self)
{
    far_member *member = &self->member;
    self->step = FAR_SUBSCRIPTION_WANTING;
    self->serial++;
    if (!far_member_hears_directory(member)) {
        member->heard_at = 0;
        far_member_wake(member);
        return;
    }
    far_message message = far_message_begin(FAR_WEIGHTS_WANT);
    far_message_number(&message, self->serial);
    far_message_number(&message, self->least);
    far_message_number(&message, self->most);
    far_message_number(&message, self->has_weights);
    far_member_send(member, member->directory, &message);
}

/* Nothing has moved yet, so where the version or its directory has gone, the next will do. */
static void abandon_offer(far_subscriber *self, far_status status)
{
    if (status != FAR_ERR_STALE && status != FAR_ERR_PEER_LOST && status != FAR_ERR_TIMEOUT) {
        far_subscription_end(self, status);
        return;
    }
    if (status != FAR_ERR_STALE)
        self->member.heard_at = 0;
    far_origin_end_version(&self->origin);
    want(self);
}

static void take_offer(far_subscriber *self, far_reader *fields)
{
    self->edition = far_read_word(fields);
    self->version = far_read_word(fields);
    self->step = FAR_SUBSCRIPTION_FETCHING;
    far_status status = far_origin_fetch(&self->origin, &self->member, fields);
    if (status != FAR_OK)
        abandon_offer(self, status);
}

/* The last version is served until the plan for the next one stands. */
static far_status prepare(far_subscriber *self)
{
    FAR_TRY(far_origin_read(&self->origin, self->member.key));
    FAR_TRY(far_origin_plan(&self->origin, &self->slicing, 0));
    self->step = FAR_SUBSCRIPTION_JOINING;
    self->relay.checksums = NULL;
    far_relay_withdraw(&self->relay);
    if (self->member.options.relay == FAR_RELAY_NEVER || self->is_near || !self->shards.bytes)
        return FAR_OK;
    return far_relay_open(&self->relay, self->serial, self->edition);
}

static void take_documents(far_subscriber *self)
{
    far_status status = far_transfer_test(self->origin.fetch);
    if (status == FAR_PENDING)
        return;
    if (status != FAR_OK)
        abandon_offer(self, status);
    else if ((status = prepare(self)) != FAR_OK)
        far_subscription_end(self, status);
    else
        join(self);
}

/* ---- Following a relay ---- */

static void take_source(far_subscriber *self, far_reader *fields)
{
    uint64_t serial = far_read_word(fields);
    far_bytes metadata = far_read_field(fields);
    if (!metadata.length) {
        read_from_origin(self);
        return;
    }
    far_status status = far_member_add_peer(&self->member, metadata, &self->upstream.id);
    if (status != FAR_OK) {
        leave_relay(self, status);
        return;
    }
    self->step = FAR_SUBSCRIPTION_FOLLOWING;
    self->heard_at = self->member.ticks;
    far_message message = far_message_begin(FAR_WEIGHTS_FOLLOW);
    far_message_number(&message, self->request);
    far_message_number(&message, serial);
    far_message_number(&message, self->edition);
    far_message_metadata(&message, self->member.agent, NULL, 0);
    far_member_send(&self->member, self->upstream.id, &message);
}

static far_status take_export(far_subscriber *self, const far_reader *fields)
{
    far_upstream *upstream = &self->upstream;
    FAR_TRY(far_bytes_keep(&upstream->message, (far_bytes){fields->at, fields->left}));
    far_reader kept = {upstream->message.at, upstream->message.length, false};
    upstream->source = far_export_read(&kept);
    return far_plan_from_relay(&upstream->plan, &self->slicing, &kept);
}

static far_status take_progress(far_subscriber *self, far_reader *fields)
{
    far_upstream *upstream = &self->upstream;
    uint64_t first = far_read_word(fields);
    uint64_t end = far_read_word(fields);
    bool has_checksums = far_read_word(fields);
    bool sound = first == upstream->available && end >= first && end <= self->slicing.piece_count &&
                 (!first || has_checksums == upstream->has_checksums) &&
                 !(has_checksums && self->shards.on_gpu);
    for (uint64_t piece = first; sound && has_checksums && piece < end; piece++)
        self->expected[piece] = far_read_word(fields);
    if (!sound || fields->failed)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "its report is malformed, or one was lost");
    upstream->available = end;
    upstream->has_checksums = has_checksums;
    return FAR_OK;
}

static void hear_relay(far_subscriber *self, far_message_type type, far_reader *fields)
{
    bool reads = self->step == FAR_SUBSCRIPTION_READING;
    far_status status;
    self->heard_at = self->member.ticks;
    if (type == FAR_WEIGHTS_EXPORT && !reads)
        status = take_export(self, fields);
    else if (type == FAR_WEIGHTS_PROGRESS && reads)
        status = take_progress(self, fields);
    else
        status = FAR_FAIL(FAR_ERR_STALE, "it has stopped serving");
    if (status == FAR_OK)
        begin_reading(self, &self->upstream.plan, &self->upstream.source);
    else
        leave_relay(self, status);
}

/* ---- Events ---- */

static void hear_directory(far_subscriber *self, far_message_type type, far_reader *fields)
{
    uint64_t number = far_read_word(fields);
    bool wanted = self->step == FAR_SUBSCRIPTION_WANTING && number == self->serial;
    bool joins = self->step == FAR_SUBSCRIPTION_JOINING;
    if (type == FAR_WEIGHTS_OFFER && wanted) {
        take_offer(self, fields);
    } else if (type == FAR_WEIGHTS_REFUSAL && wanted) {
        far_subscription_end(self, far_read_error(fields));
    } else if (type == FAR_WEIGHTS_SOURCE && joins && number == self->request) {
        take_source(self, fields);
    } else if (type == FAR_WEIGHTS_CLOSING && joins) {
        read_from_origin(self);
    }
}

static void receive(far_member *member, uint64_t sender, far_message_type type, far_reader *fields)
{
    far_subscriber *self = subscriber_of(member);
    if (sender == member->directory)
        hear_directory(self, type, fields);
    else if (type == FAR_WEIGHTS_FOLLOW)
        far_relay_admit(&self->relay, fields);
    else if (sender == self->upstream.id && far_read_word(fields) == self->request)
        hear_relay(self, type, fields);
}

static void transfers_ended(far_member *member)
{
    far_subscriber *self = subscriber_of(member);
    if (self->step == FAR_SUBSCRIPTION_FETCHING)
        take_documents(self);
    else if (self->step == FAR_SUBSCRIPTION_READING)
        read_pieces(self);
}

static void tick(far_member *member)
{
    far_subscriber *self = subscriber_of(member);
    far_relay_report(&self->relay);
    bool silent = member->ticks - self->heard_at > FAR_WEIGHTS_SILENT_TICKS;
    if (silent && self->step == FAR_SUBSCRIPTION_JOINING)
        read_from_origin(self);
    else if (silent && self->upstream.id && self->upstream.available < self->slicing.piece_count)
        leave_relay(self, FAR_FAIL(FAR_ERR_TIMEOUT, "it has fallen silent"));
    else
        transfers_ended(member);
}

static bool needs_directory(far_member *member)
{
    return subscriber_of(member)->step == FAR_SUBSCRIPTION_WANTING;
}

static void found_directory(far_member *member, far_status status, bool is_new)
{
    far_subscriber *self = subscriber_of(member);
    (void)is_new;
    if (self->step != FAR_SUBSCRIPTION_WANTING)
        return;
    if (status == FAR_OK)
        want(self);
    else
        far_subscription_end(self, status);
}

const far_member_ops far_subscription_ops = {needs_directory, found_directory, receive,
                                             transfers_ended, tick};

static void begin(far_subscriber *self, bool loads)
{
    self->loads = loads;
    self->silent_relays = 0;
    self->origin_error.status = FAR_OK;
    self->pull.landed = self->pull.started = 0;
    self->pull.changed = false;
}

void far_subscription_pull(far_subscriber *self, uint64_t least, uint64_t most)
{
    begin(self, false);
    self->least = least;
    self->most = most;
    want(self);
}

void far_subscription_load(far_subscriber *self)
{
    begin(self, true);
    far_status status = far_origin_plan(&self->origin, &self->slicing, 0);
    if (status != FAR_OK) {
        far_subscription_end(self, status);
        return;
    }
    far_subscription_withdraw(self);
    self->relay.checksums = NULL;
    read_from_origin(self);
}
