#include "conformance/promise.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_CASES = 256 }; /* for one setup */

struct instance {
    const setup *setup;
    const promise *promise;
    far_operation operation;
    char name[128];
};

static const struct instance *this_instance(void)
{
    return test_data();
}

const setup *this_setup(void)
{
    return this_instance()->setup;
}

far_operation this_operation(void)
{
    return this_instance()->operation;
}

/* ---- Pairs --------------------------------------------------------------------------------- */

node *pair_node(bool here, const char *name, const char *options)
{
    const setup *chosen = this_setup();
    process *home = NULL;
    if (!here && chosen->placement == OTHER_PROCESS)
        home = chosen->start ? chosen->start() : process_start(NULL);
    return node_start(
        home, name,
        test_text("%s %s", chosen->options ? chosen->options : "", options ? options : ""));
}

void pair_meet(pair *self)
{
    if (self->owner != self->initiator)
        self->peer = node_meet(self->initiator, self->owner);
}

pair *pair_open(pair_shape shape)
{
    const setup *chosen = this_setup();
    uint64_t bytes = shape.bytes ? shape.bytes : FAR_MIB;
    pair *self = test_memory(1, sizeof *self);
    self->initiator = pair_node(!shape.reversed, "initiator", shape.options);
    self->owner = chosen->placement == SAME_AGENT
                      ? self->initiator
                      : pair_node(shape.reversed, "owner", shape.options);
    self->local = buffer_create(self->initiator, chosen->local, bytes);
    self->remote = buffer_create(self->owner, chosen->remote, bytes);
    if (!shape.unregistered) {
        buffer_open(self->local, 0);
        buffer_open(self->remote, 0);
        pair_meet(self);
    }
    return self;
}

void pair_prove(pair *self)
{
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        plan *moves = plan_create(operation, self->local, self->peer, self->remote, 4);
        plan_scatter(moves, 8, 200);
        outcome ended = plan_run(moves, NULL);
        check_that(ended.status == FAR_OK, "the pair is not usable: %s", ended.message);
        plan_apply(moves);
    }
    buffer_check(self->local);
    buffer_check(self->remote);
}

void pair_settle(buffer *local, far_peer *peer, buffer *remote)
{
    plan *later = plan_create(FAR_READ, local, peer, remote, 1);
    plan_add(later, 0, 0, 1);
    check_ok(plan_run(later, NULL).status);
    buffer_write(local, 0, 1);
}

plan *pair_plan(pair *self, size_t count, uint64_t least, uint64_t most)
{
    plan *moves = plan_create(this_operation(), self->local, self->peer, self->remote, count);
    plan_scatter(moves, least, most);
    return moves;
}

plan *pair_bulk_plan(pair *self)
{
    return pair_plan(self, 4096, 256, 64 * FAR_KIB);
}

void pair_verify(const plan *moves)
{
    const setup *chosen = this_setup();
    outcome ended = plan_verify(moves, NULL);
    check_that(strstr(test_text(",%s,", chosen->path), test_text(",%s,", ended.path)) &&
                   ended.fallback == chosen->fallback,
               "the path was '%s'%s, and not '%s': %s", ended.path,
               ended.fallback ? ", as a fallback" : "", chosen->path, ended.reason);
    check_that(*ended.reason, "no reason is given for the path '%s'", ended.path);
}

uint64_t pair_time(const plan *moves)
{
    job *moving = job_create(moves, NULL);
    uint64_t least = FAR_FOREVER;
    for (int round = 0; round < 3; round++) {
        uint64_t began = far_now();
        check_ok(job_post(moving));
        check_ok(job_wait(moving, PATIENCE));
        least = far_min(least, far_now() - began);
    }
    job_release(moving);
    buffer_fill(plan_destination(moves));
    return least;
}

void pair_dawdle(job *moving, uint64_t duration)
{
    uint64_t delay = test_between(0, duration) >> test_between(0, 2);
    if (test_between(0, 1))
        test_sleep(delay);
    else
        (void)job_wait(moving, delay);
}

outcome pair_await(job *moving, far_status cause, far_status other)
{
    far_status status = job_wait(moving, PATIENCE);
    outcome ended = job_outcome(moving);
    check_that(status != FAR_PENDING, "the transfer does not end");
    check(ended.status == status && ended.state == FAR_STATE_ENDED);
    if (status == FAR_OK) {
        check(ended.bytes_done == moving->plan->bytes);
        return ended;
    }
    check_that(ended.cause == cause || ended.cause == other, "it gave '%s', and not '%s': %s",
               far_status_name(ended.cause), far_status_name(cause), ended.message);
    check(status == ended.cause || status == FAR_ERR_UNKNOWN_OUTCOME);
    check_that(*ended.message, "'%s' came without a message", far_status_name(status));
    return ended;
}

/* ---- The list of cases --------------------------------------------------------------------- */

static void run_instance(void)
{
    const struct instance *instance = this_instance();
    const setup *chosen = instance->setup;
    const char *reason = chosen->unavailable ? chosen->unavailable() : NULL;
    if (reason)
        skip_because("%s", reason);
    const char *name = instance->name + strlen(chosen->name) + 1;
    for (const exemption *exempt = chosen->exemptions; exempt && exempt->cases; exempt++)
        if (fnmatch(exempt->cases, name, 0) == 0 ||
            fnmatch(exempt->cases, instance->promise->name, 0) == 0)
            skip_because("%s", exempt->reason);
    if (chosen->begin)
        chosen->begin();
    instance->promise->run();
}

static bool applies(const promise *kept, const setup *chosen)
{
    if (kept->needs & TWO_PROCESSES)
        return chosen->placement == OTHER_PROCESS;
    return !(kept->needs & TWO_AGENTS) || chosen->placement != SAME_AGENT;
}

static size_t list_instances(const setup *chosen, struct instance *instances)
{
    static const promise *const groups[] = {
        data_promises, ending_promises,       door_promises,  waiting_promises,
        key_promises,  notification_promises, guest_promises,
    };
    size_t count = 0;
    for (size_t i = 0; i < FAR_COUNT(groups); i++)
        for (const promise *kept = groups[i]; kept->name; kept++) {
            bool each_way = kept->needs & EACH_WAY;
            far_operation last = each_way ? FAR_WRITE : FAR_READ;
            for (far_operation way = FAR_READ; way <= last && applies(kept, chosen); way++) {
                check(count < MOST_CASES);
                struct instance *instance = &instances[count++];
                *instance = (struct instance){chosen, kept, way, ""};
                const char *suffix = way == FAR_READ ? "/read" : "/write";
                snprintf(instance->name, sizeof instance->name, "%s/%s%s", chosen->name, kept->name,
                         each_way ? suffix : "");
            }
        }
    return count;
}

int conformance_main(int argc, char **argv, const setup *setups, size_t count)
{
    struct instance *instances = calloc(count * MOST_CASES, sizeof *instances);
    test_case *cases = calloc(count * MOST_CASES, sizeof *cases);
    check(instances && cases);
    size_t used = 0;
    for (size_t i = 0; i < count; i++)
        used += list_instances(&setups[i], instances + used);
    for (size_t i = 0; i < used; i++)
        cases[i] = (test_case){instances[i].name, run_instance, &instances[i]};
    int status = test_main(argc, argv, cases, used);
    free(cases);
    free(instances);
    return status;
}
