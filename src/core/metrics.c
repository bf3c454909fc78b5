/* What the rails are doing, as structs and in Prometheus's text format. */
#include <farcopy/backend/array.h>
#include <farcopy/network.h>

#include "core/agent.h"
#include "core/link.h"
#include "core/rail.h"
#include "core/route.h"
#include "util/log.h"
#include "util/sized.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct rail_list {
    far_rail_info *rails;
    size_t count;
    size_t capacity;
    size_t route_start; /* the first entry of the route that is being collected */
};

/* Routes that share a rail each count their own part of it. One entry adds those up. */
static far_status find_entry(struct rail_list *rail_list, const far_rail *rail,
                             far_rail_info **found)
{
    const far_peer *peer = rail->route->link->peer;
    for (size_t i = rail_list->count; i-- > 0;) {
        far_rail_info *info = *found = &rail_list->rails[i];
        if (info->incarnation != peer->identity.incarnation)
            break;
        if (strcmp(info->path, rail->route->path) == 0 && strcmp(info->name, rail->name) == 0 &&
            i < rail_list->route_start)
            return FAR_OK;
    }
    FAR_TRY(FAR_RESERVE(rail_list->rails, rail_list->capacity, rail_list->count + 1));
    far_rail_info *info = *found = &rail_list->rails[rail_list->count++];
    *info = (far_rail_info){.incarnation = peer->identity.incarnation};
    (void)snprintf(info->peer, sizeof info->peer, "%s", peer->name);
    (void)snprintf(info->path, sizeof info->path, "%s", rail->route->path);
    (void)snprintf(info->name, sizeof info->name, "%s", rail->name);
    return FAR_OK;
}

static far_status collect_rail(struct rail_list *rail_list, const far_rail *rail)
{
    far_rail_info *info;
    FAR_TRY(find_entry(rail_list, rail, &info));
    info->up |= rail->up;
    info->bytes += atomic_load(&rail->bytes_done);
    info->bytes_in_flight += rail->bytes_in_flight;
    info->speed = far_max(info->speed, rail->sampler.speed);
    info->samples += rail->sampler.samples;
    info->failures = far_max(info->failures, rail->failures);
    return FAR_OK;
}

/* Routes are only ever added. */
static far_route *next_route(far_link *link, const far_route *route)
{
    far_lock(&link->lock);
    far_dlist *node = route ? route->node.next : link->routes.next;
    far_unlock(&link->lock);
    return node == &link->routes ? NULL : FAR_CONTAINER(node, far_route, node);
}

static far_status collect_route(struct rail_list *rail_list, far_route *route)
{
    far_status status = FAR_OK;
    rail_list->route_start = rail_list->count;
    far_lock(&route->lock);
    FAR_DLIST_EACH (node, &route->rails)
        if (status == FAR_OK)
            status = collect_rail(rail_list, FAR_CONTAINER(node, far_rail, node));
    far_route_unlock(route);
    return status;
}

static far_status collect_peer(struct rail_list *rail_list, far_peer *peer)
{
    for (size_t i = 0; i < FAR_MAX_BACKENDS; i++) {
        far_link *link = atomic_load(&peer->links[i]);
        for (far_route *route = NULL; link && (route = next_route(link, route));)
            if (route->shape.flags & FAR_ROUTE_SAMPLED)
                FAR_TRY(collect_route(rail_list, route));
    }
    return FAR_OK;
}

static far_status collect_agent(struct rail_list *rail_list, far_agent *agent)
{
    far_status status = collect_peer(rail_list, agent->self);
    far_peer *peer;
    far_lock(&agent->peers.lock);
    for (size_t position = 0;
         status == FAR_OK && (peer = far_table_next(&agent->peers.by_incarnation, &position));)
        status = collect_peer(rail_list, peer);
    far_unlock(&agent->peers.lock);
    return status;
}

far_status far_agent_rails(far_agent *agent, far_peer *peer, far_rail_info *rails, size_t capacity,
                           size_t *count)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(count);
    if (capacity)
        FAR_REQUIRE(rails);
    if (peer)
        FAR_TRY(far_peer_resolve(agent, &peer));
    struct rail_list rail_list = {0};
    far_status status = peer ? collect_peer(&rail_list, peer) : collect_agent(&rail_list, agent);
    if (status == FAR_OK)
        status = far_sized_write_array(rails, rail_list.rails, sizeof *rail_list.rails,
                                       far_min(rail_list.count, capacity), "far_rail_info");
    free(rail_list.rails);
    if (status == FAR_OK)
        *count = rail_list.count;
    return status;
}

/* ---- Prometheus ---------------------------------------------------------------------------- */

struct metric {
    const char *name; /* a counter's ends in _total */
    const char *help;
    size_t offset; /* of a uint64_t */
};

#define OF_AGENT(field) offsetof(far_agent_info, field)
#define OF_RAIL(field) offsetof(far_rail_info, field)

static const struct metric agent_metrics[] = {
    {"regions", "Registered regions.", OF_AGENT(regions)},
    {"peers", "Peers whose metadata is loaded.", OF_AGENT(peers)},
    {"sessions", "Agents that are connected to this one.", OF_AGENT(sessions)},
    {"transfers_done_total", "Transfers that were done.", OF_AGENT(transfers_done)},
    {"transfers_failed_total", "Transfers that failed, timed out or were cancelled.",
     OF_AGENT(transfers_failed)},
    {"bytes_total", "Bytes moved by this agent's transfers.", OF_AGENT(bytes_done)},
    {"notifications_received_total", "Notifications that were queued.",
     OF_AGENT(notifications_received)},
    {"notifications_dropped_total", "Notifications that found the queue full.",
     OF_AGENT(notifications_dropped)},
};

static const struct metric log_drops = {"log_lines_dropped_total",
                                        "Lines of the process's log that were dropped.", 0};
static const struct metric rail_up = {"rail_up", "Whether the rail is given chunks.", 0};

static const struct metric rail_metrics[] = {
    {"rail_bytes_total", "Payload that the peer confirmed.", OF_RAIL(bytes)},
    {"rail_in_flight_bytes", "Payload that is not confirmed yet.", OF_RAIL(bytes_in_flight)},
    {"rail_speed_bytes_per_second", "Estimated speed; 0 without a sample.", OF_RAIL(speed)},
    {"rail_samples_total", "Samples of the speed.", OF_RAIL(samples)},
    {"rail_failures_total", "How often the rail went down.", OF_RAIL(failures)},
};

/* The stream remembers a failed write, so the writers below check none. */
static void write_heading(FILE *out, const struct metric *metric)
{
    (void)fprintf(out, "# HELP farcopy_%s %s\n# TYPE farcopy_%s %s\n", metric->name, metric->help,
                  metric->name, strstr(metric->name, "_total") ? "counter" : "gauge");
}

/* The format takes only UTF-8, and has an escape for a newline alone. Any other byte that is not
 * printable becomes the text \xNN. */
static void write_label(FILE *out, const char *opening, const char *value)
{
    (void)fprintf(out, "%s=\"", opening);
    for (size_t length; *value; value += far_max(length, 1)) {
        length = far_printable_length(value);
        if (strchr("\\\"\n", *value))
            (void)fprintf(out, "\\%c", *value == '\n' ? 'n' : *value);
        else if (length)
            (void)fwrite(value, 1, length, out);
        else
            (void)fprintf(out, "\\\\x%02x", (unsigned char)*value);
    }
    (void)fputc('"', out);
}

static void write_value(FILE *out, const struct metric *metric, const char *agent,
                        const far_rail_info *rail, uint64_t value)
{
    (void)fprintf(out, "farcopy_%s", metric->name);
    write_label(out, "{agent", agent);
    if (rail) {
        write_label(out, ",peer", rail->peer);
        (void)fprintf(out, ",incarnation=\"%016" PRIx64 "\"", rail->incarnation);
        write_label(out, ",path", rail->path);
        write_label(out, ",rail", rail->name);
    }
    (void)fprintf(out, "} %" PRIu64 "\n", value);
}

static uint64_t value_of(const void *info, const struct metric *metric)
{
    uint64_t value;
    memcpy(&value, (const char *)info + metric->offset, sizeof value);
    return value;
}

static void write_metrics(FILE *out, const far_agent_info *agent, const struct rail_list *rail_list)
{
    for (size_t i = 0; i < FAR_COUNT(agent_metrics); i++) {
        write_heading(out, &agent_metrics[i]);
        write_value(out, &agent_metrics[i], agent->name, NULL, value_of(agent, &agent_metrics[i]));
    }
    write_heading(out, &log_drops);
    write_value(out, &log_drops, agent->name, NULL, far_log_dropped());
    write_heading(out, &rail_up);
    for (size_t r = 0; r < rail_list->count; r++)
        write_value(out, &rail_up, agent->name, &rail_list->rails[r], rail_list->rails[r].up != 0);
    for (size_t i = 0; i < FAR_COUNT(rail_metrics); i++) {
        write_heading(out, &rail_metrics[i]);
        for (size_t r = 0; r < rail_list->count; r++)
            write_value(out, &rail_metrics[i], agent->name, &rail_list->rails[r],
                        value_of(&rail_list->rails[r], &rail_metrics[i]));
    }
}

static far_status make_text(const far_agent_info *agent, const struct rail_list *rail_list,
                            char **text)
{
    char *made = NULL;
    size_t length;
    FILE *out = open_memstream(&made, &length);
    if (!out)
        return FAR_FAIL_MEMORY("the metrics");
    write_metrics(out, agent, rail_list);
    bool failed = ferror(out);
    if (fclose(out) != 0 || failed || !made) {
        free(made);
        return FAR_FAIL_MEMORY("the metrics");
    }
    *text = made;
    return FAR_OK;
}

far_status far_agent_metrics(far_agent *agent, char **text)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(text);
    far_agent_info info = FAR_INIT(info);
    FAR_TRY(far_agent_describe(agent, &info));
    struct rail_list rail_list = {0};
    far_status status = collect_agent(&rail_list, agent);
    if (status == FAR_OK)
        status = make_text(&info, &rail_list, text);
    free(rail_list.rails);
    return status;
}
