#include "backends/storage/s3/connection.h"

#include "backends/storage/s3/protocol.h"
#include "backends/storage/s3/scheduler.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/hash_table.h>

#include <stdlib.h>
#include <string.h>

/* How often a request looks whether credentials or a stage have come, or a fence has gone. */
#define POLL_INTERVAL FAR_MILLISECOND

#define FIRST_BACKOFF (20 * FAR_MILLISECOND)
#define LONGEST_BACKOFF (2 * FAR_SECOND)
#define LONGEST_RETRY_AFTER 5 /* seconds */

/* An attempt that is silent for this long is given up, and the next may take twice as long. A store
 * gets longer to answer a write, since giving up leaves that in doubt. */
#define STALL (10 * FAR_SECOND)
#define COMMIT_STALL (30 * FAR_SECOND)

/* An abort has no transfer whose timeout would end it. */
#define ABORT_TIMEOUT (30 * FAR_SECOND)

enum {
    MOST_DOUBLINGS = 7,
    FIRST_CONTACTS = 3, /* attempts to reach an endpoint that has never answered */
};

static far_bucket *bucket_of(const far_s3_connection *self)
{
    return self->request->object->name->bucket;
}

static bool is_wanted(const far_s3_connection *self)
{
    return far_s3_request_is_wanted(self->job, self->request);
}

static void note_trouble(far_s3_connection *self, const char *text)
{
    (void)snprintf(self->trouble, sizeof self->trouble, "%s", text);
}

static void note_progress(far_s3_connection *self)
{
    self->moved = true;
    self->trouble[0] = '\0';
    if (self->attached)
        far_s3_job_note_progress(self->job);
}

/* ---- The end of a request ---- */

static void fail(far_s3_connection *self, far_status status)
{
    if (self->request->step == FAR_S3_ABORT) {
        far_s3_name_blame(self->request->object->name, status);
        far_log(FAR_LOG_WARN, "the parts of a failed upload stay in the store: %s",
                far_last_error());
    } else {
        far_s3_request_fail(self->request, status);
    }
    far_s3_scheduler_finish(self);
}

static void explain_stop(far_s3_connection *self)
{
    self->request->spares_others = self->request->step == FAR_S3_GET;
    far_fail(FAR_ERR_CANCELLED, "%s",
             *self->trouble ? self->trouble : "the store has not answered");
}

static void stop(far_s3_connection *self)
{
    explain_stop(self);
    fail(self, FAR_ERR_CANCELLED);
}

/* ---- The end of an attempt ---- */

static uint64_t backoff(const far_s3_connection *self)
{
    const far_s3_answer *answer = &self->exchange.answer;
    /* A socket that the store closed while it was idle is no sign of load. */
    if (self->setbacks == 1 && answer->status < 300 &&
        self->exchange.transport == FAR_S3_TRANSPORT_BROKEN)
        return 0;
    uint64_t most =
        far_min(FIRST_BACKOFF << far_min(self->setbacks - 1, MOST_DOUBLINGS), LONGEST_BACKOFF);
    uint64_t jittered = most / 2 + far_hash_number(far_now()) % (most / 2);
    return far_max(jittered, far_min(answer->retry_after, LONGEST_RETRY_AFTER) * FAR_SECOND);
}

static bool is_hopeless(const far_s3_connection *self)
{
    if (self->request->step == FAR_S3_ABORT)
        return far_now() - self->began_at > ABORT_TIMEOUT;
    return !atomic_load(&bucket_of(self)->answered) && self->setbacks >= FIRST_CONTACTS &&
           self->exchange.transport == FAR_S3_TRANSPORT_UNREACHED;
}

static void try_again(far_s3_connection *self, uint64_t delay)
{
    note_trouble(self, far_last_error());
    if (far_log_enabled(FAR_LOG_DEBUG)) {
        far_s3_name_blame(self->request->object->name, FAR_ERR_IO);
        far_log(FAR_LOG_DEBUG, "trying again in %" PRIu64 " ms: %s", delay / FAR_MILLISECOND,
                far_last_error());
    }
    far_loop_defer(self->body.loop, &self->attempt, is_wanted(self) ? delay : 0);
}

/* Once its region is deregistered, an object may be removed, and an error then says nothing. */
static far_status check_regions(far_s3_connection *self)
{
    const far_s3_request *request = self->request;
    if (self->attached && request->step == FAR_S3_GET)
        FAR_TRY(
            far_s3_gates_enter(&self->body.gates, request->pieces, request->piece_count, false));
    far_s3_gates_leave(&self->body.gates);
    return FAR_OK;
}

static far_s3_verdict judge(far_s3_connection *self, far_status *status)
{
    far_s3_request *request = self->request;
    if (self->exchange.answer.status)
        atomic_store(&bucket_of(self)->answered, true);
    if (self->body.error.status == FAR_OK && request->landed < request->end)
        far_error_keep(&self->body.error, check_regions(self));
    if (self->body.error.status != FAR_OK) {
        request->spares_others = request->step == FAR_S3_GET;
        *status = far_error_raise(&self->body.error);
        return FAR_S3_FAILED;
    }
    if ((*status = far_error_raise(&self->rejection)) != FAR_OK)
        return FAR_S3_FAILED;
    far_s3_verdict verdict = far_s3_judge(request, &self->exchange, self->keys, self->sent, status);
    if (verdict != FAR_S3_EXPIRED && verdict != FAR_S3_REFUSED)
        return verdict;
    if (self->keys_from)
        return FAR_S3_FAILED;
    self->keys_from =
        far_s3_provider_refused(bucket_of(self)->provider, self->keys, verdict == FAR_S3_EXPIRED);
    return self->keys_from ? FAR_S3_REFUSED : FAR_S3_FAILED;
}

static void clear_attempt(far_s3_connection *self)
{
    self->state = FAR_S3_WAITING;
    far_s3_gates_leave(&self->commit);
    far_s3_keys_drop(self->keys);
    self->keys = NULL;
    free(self->document);
    self->document = NULL;
}

/* The exchange has ended or was stopped. */
static void end_attempt(far_s3_connection *self)
{
    self->state = FAR_S3_DRAINING;
    if (!far_s3_body_close(&self->body, is_wanted(self)))
        return;
    far_status status = FAR_OK;
    far_s3_verdict verdict = judge(self, &status);
    clear_attempt(self);
    self->setbacks++;
    if (verdict == FAR_S3_SUCCEEDED) {
        self->request->succeeded = true;
        note_progress(self);
        far_s3_scheduler_finish(self);
    } else if (verdict == FAR_S3_REFUSED) {
        try_again(self, 0);
    } else if (verdict == FAR_S3_TRANSIENT && !is_hopeless(self)) {
        try_again(self, backoff(self));
    } else {
        fail(self, status);
    }
}

static void on_ended(far_s3_exchange *exchange)
{
    end_attempt(FAR_CONTAINER(exchange, far_s3_connection, exchange));
}

static void cut(far_s3_connection *self, const char *why)
{
    far_s3_exchange_stop(&self->exchange);
    (void)snprintf(self->exchange.trouble, sizeof self->exchange.trouble, "%s", why);
    end_attempt(self);
}

static void on_copied(far_s3_body *body)
{
    far_s3_connection *self = FAR_CONTAINER(body, far_s3_connection, body);
    self->heard_at = far_now();
    if (self->state == FAR_S3_DRAINING)
        end_attempt(self);
    else if (body->error.status != FAR_OK)
        cut(self, "");
    else
        far_s3_exchange_resume(&self->exchange);
}

/* ---- Bodies ---- */

/* Bytes that an earlier attempt had moved too are no progress, or a store that fails every attempt
 * at its end would never let the transfer time out. */
static void note_bytes(far_s3_connection *self)
{
    if (self->body.position <= self->furthest)
        return;
    self->furthest = self->body.position;
    self->setbacks = 0;
    note_progress(self);
}

static far_status on_send(far_s3_exchange *exchange, char *bytes, size_t *length)
{
    far_s3_connection *self = FAR_CONTAINER(exchange, far_s3_connection, exchange);
    const far_s3_object *object = self->request->object;
    bool last;
    self->heard_at = far_now();
    if (self->sent || self->request->step == FAR_S3_CREATE) {
        *length = 0;
        return FAR_OK;
    }
    if (self->document) {
        *length = far_min(*length, self->document_length - self->document_sent);
        memcpy(bytes, self->document + self->document_sent, *length);
        last = (self->document_sent += *length) == self->document_length;
    } else {
        FAR_TRY(far_s3_body_load(&self->body, bytes, length));
        note_bytes(self);
        last = self->body.position == self->request->end;
    }
    /* From its last byte on a write cannot be recalled, so deregistering waits for the answer. */
    if (last && far_s3_step_commits(self->request->step))
        far_error_keep(&self->rejection, far_s3_gates_enter(&self->commit, object->pieces,
                                                            object->piece_count, false));
    self->sent = last && self->rejection.status == FAR_OK;
    return self->rejection.status;
}

static far_status on_receive(far_s3_exchange *exchange, const char *bytes, size_t length)
{
    far_s3_connection *self = FAR_CONTAINER(exchange, far_s3_connection, exchange);
    far_s3_request *request = self->request;
    self->heard_at = far_now();
    if (!far_s3_carries_data(request, &exchange->answer)) {
        size_t before = exchange->answer.text_length;
        far_s3_answer_add_text(&exchange->answer, bytes, length);
        /* White space says that the store is still joining the parts. */
        if (request->step == FAR_S3_COMPLETE && exchange->answer.status < 300 &&
            exchange->answer.text_length == before && !self->setbacks)
            note_progress(self);
        return FAR_OK;
    }
    if (!self->accepted) {
        self->accepted = true;
        far_error_keep(&self->rejection,
                       far_s3_accept_data(request, &exchange->answer, &self->unwanted));
    }
    FAR_TRY(self->rejection.status);
    size_t dropped = far_min(self->unwanted, length);
    size_t taken = far_min(length - dropped, request->end - self->body.position);
    FAR_TRY(far_s3_body_store(&self->body, bytes + dropped, taken));
    self->unwanted -= dropped;
    note_bytes(self);
    /* The rest of a whole object is not waited for. */
    return dropped + taken == length ? FAR_OK : FAR_ERR_CANCELLED;
}

/* ---- The start of an attempt ---- */

static far_status wait_for(far_s3_connection *self, far_status status, const char *what)
{
    if (status == FAR_PENDING)
        note_trouble(self, what);
    return status;
}

static far_status send_request(far_s3_connection *self)
{
    far_s3_message message;
    FAR_TRY(far_s3_word_request(self->request, &message, &self->document));
    message.keys = self->keys;
    self->document_length = message.length;
    self->document_sent = 0;
    self->sent = self->accepted = false;
    self->rejection.status = FAR_OK;
    self->heard_at = far_now();
    return far_s3_exchange_start(&self->exchange, self->client, &message);
}

static far_status begin_attempt(far_s3_connection *self)
{
    if (far_s3_scheduler_is_fenced(self))
        return wait_for(self, FAR_PENDING, "the store has not answered an earlier write to it");
    FAR_TRY(wait_for(self,
                     far_s3_provider_get(bucket_of(self)->provider, far_agent_cpus(self->agent),
                                         self->began_at, self->keys_from, &self->keys),
                     "the callback has not given credentials"));
    FAR_TRY(wait_for(self, far_s3_body_open(&self->body, self->job, self->request),
                     "all staging memory is in use"));
    if (!self->setbacks)
        self->trouble[0] = '\0';
    far_status status = send_request(self);
    if (status != FAR_OK)
        (void)far_s3_body_close(&self->body, false);
    return status;
}

static void attempt(far_task *task)
{
    far_s3_connection *self = FAR_CONTAINER(task, far_s3_connection, attempt);
    if (!is_wanted(self)) {
        stop(self);
        return;
    }
    far_status status = begin_attempt(self);
    if (status == FAR_OK) {
        self->state = FAR_S3_RUNNING;
        return;
    }
    clear_attempt(self);
    if (status == FAR_PENDING)
        far_loop_defer(self->body.loop, task, POLL_INTERVAL);
    else
        fail(self, status);
}

void far_s3_connection_start(far_s3_connection *self)
{
    self->began_at = far_now();
    self->furthest = self->request->begin;
    self->setbacks = self->stalls = 0;
    self->keys_from = 0;
    self->moved = false;
    self->trouble[0] = '\0';
    self->state = FAR_S3_WAITING;
    far_loop_defer(self->body.loop, &self->attempt, 0);
}

/* ---- Stopping ---- */

void far_s3_connection_review(far_s3_connection *self, bool at_once)
{
    far_s3_request *request = self->request;
    /* Without the answer, an upload could not be aborted, a part could land after the abort, or a
     * write after the end of its transfer. */
    bool awaits_answer =
        self->state == FAR_S3_RUNNING && (self->sent || request->step == FAR_S3_CREATE);
    if (at_once || (!is_wanted(self) && !awaits_answer)) {
        if (self->state == FAR_S3_RUNNING)
            cut(self, *self->trouble ? self->trouble : "the store has not answered");
        else if (self->state == FAR_S3_WAITING && far_loop_cancel(self->body.loop, &self->attempt))
            stop(self);
    } else if (self->attached && atomic_load(&self->job->order) == FAR_ORDER_ABANDON) {
        bool commits = awaits_answer && far_s3_step_commits(request->step);
        explain_stop(self);
        far_s3_request_fail(request, FAR_ERR_CANCELLED);
        request->in_doubt |= commits;
        far_s3_scheduler_detach(self, commits);
    }
}

void far_s3_connection_check_stall(far_s3_connection *self, uint64_t now)
{
    /* A request that is no longer wanted gets no longer, since deregistering may wait for it. */
    uint64_t limit = (self->commit.count ? COMMIT_STALL : STALL)
                     << (is_wanted(self) ? far_min(self->stalls, MOST_DOUBLINGS) : 0);
    if (self->state != FAR_S3_RUNNING || self->body.copying || now < self->heard_at + limit)
        return;
    self->stalls++;
    cut(self, "the store has not answered");
}

far_s3_connection *far_s3_connection_create(far_agent *agent, far_s3_worker *worker,
                                            far_s3_client *client)
{
    far_s3_connection *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    made->agent = agent;
    made->worker = worker;
    made->client = client;
    far_dlist_init(&made->node);
    far_dlist_init(&made->fence);
    made->attempt.run = attempt;
    made->body.loop = client->loop;
    made->body.staging = far_agent_staging(agent);
    made->body.copied = on_copied;
    made->exchange.send = on_send;
    made->exchange.receive = on_receive;
    made->exchange.ended = on_ended;
    return made;
}

void far_s3_connection_free(far_s3_connection *self)
{
    far_s3_exchange_free(&self->exchange);
    free((void *)self->commit.regions);
    free((void *)self->body.gates.regions);
    free(self);
}
