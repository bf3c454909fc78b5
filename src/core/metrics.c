/* An agent's counters and rails in Prometheus's text format. */
#include "core/agent.h"
#include "util/log.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

static const struct metric rail_metrics[] = {
    {"rail_bytes_total", "Payload that the peer confirmed.", OF_RAIL(bytes)},
    {"rail_in_flight_bytes", "Payload that is not confirmed yet.", OF_RAIL(bytes_in_flight)},
    {"rail_speed_bytes_per_second", "Estimated speed; 0 without a sample.", OF_RAIL(speed)},
    {"rail_samples_total", "Samples of the speed.", OF_RAIL(samples)},
    {"rail_failures_total", "How often the rail went down.", OF_RAIL(failures)},
};

static const char *const operations[] = {"read", "write"};

/* The stream remembers a failed write, so the functions below check none. */
struct page {
    FILE *out;
    const char *agent;
    const char *family; /* of the last heading */
};

/* Names and values in turn. */
#define LABELS(...) ((const char *const[]){__VA_ARGS__, NULL})

static void begin_family(struct page *page, const char *name, const char *help)
{
    const char *type = "gauge";
    if (strstr(name, "_total"))
        type = "counter";
    else if (strstr(name, "_duration_"))
        type = "histogram";
    (void)fprintf(page->out, "# HELP farcopy_%s %s\n# TYPE farcopy_%s %s\n", name, help, name,
                  type);
    page->family = name;
}

/* The format takes only UTF-8, and has an escape for a newline alone. Any other byte that is not
 * printable becomes the text \xNN. */
static void write_label(FILE *out, char before, const char *name, const char *value)
{
    (void)fprintf(out, "%c%s=\"", before, name);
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

static void begin_sample(const struct page *page, const char *suffix, const char *const *labels)
{
    (void)fprintf(page->out, "farcopy_%s%s", page->family, suffix);
    write_label(page->out, '{', "agent", page->agent);
    for (; labels && *labels; labels += 2)
        write_label(page->out, ',', labels[0], labels[1]);
}

static void write_part(const struct page *page, const char *suffix, const char *const *labels,
                       uint64_t value)
{
    begin_sample(page, suffix, labels);
    (void)fprintf(page->out, "} %" PRIu64 "\n", value);
}

static void write_sample(const struct page *page, const char *const *labels, uint64_t value)
{
    write_part(page, "", labels, value);
}

static uint64_t value_of(const void *info, const struct metric *metric)
{
    uint64_t value;
    memcpy(&value, (const char *)info + metric->offset, sizeof value);
    return value;
}

static void write_agent(struct page *page, far_agent *agent, const far_agent_info *info)
{
    for (size_t i = 0; i < FAR_COUNT(agent_metrics); i++) {
        begin_family(page, agent_metrics[i].name, agent_metrics[i].help);
        write_sample(page, NULL, value_of(info, &agent_metrics[i]));
    }
    begin_family(page, "log_lines_dropped_total", "Lines of the process's log that were dropped.");
    write_sample(page, NULL, far_log_dropped());

    uint64_t served[2];
    far_sessions_served(&agent->sessions, served);
    begin_family(page, "served_bytes_total", "Bytes that peers read or wrote here.");
    for (size_t i = 0; i < 2; i++)
        write_sample(page, LABELS("operation", operations[i]), served[i]);
}

static void write_durations(const struct page *page, const char *path,
                            const far_path_counters *counters)
{
    uint64_t count = 0;
    for (unsigned i = 0; i < FAR_DURATION_BUCKETS; i++) {
        char bound[24] = "+Inf";
        /* This is not %g, which follows the locale. */
        if (i + 1 < FAR_DURATION_BUCKETS)
            (void)snprintf(bound, sizeof bound, "%u.%06u", (1U << i) / 1000000,
                           (1U << i) % 1000000);
        count += counters->done[i];
        write_part(page, "_bucket", LABELS("path", path, "le", bound), count);
    }
    begin_sample(page, "_sum", LABELS("path", path));
    (void)fprintf(page->out, "} %" PRIu64 "e-9\n", (uint64_t)counters->duration);
    write_part(page, "_count", LABELS("path", path), count);
}

/* A path appears once a transfer has ended on it. */
static void write_paths(struct page *page, const far_backends *backends, const far_counters *sum)
{
    const char *names[FAR_MAX_PATHS];
    const far_path_counters *used[FAR_MAX_PATHS];
    size_t count = 0;
    for (unsigned i = 0; i < backends->path_count; i++) {
        const far_path_counters *path = &sum->paths[1 + i];
        if (path->duration || path->bytes[0] || path->bytes[1] || path->fallbacks) {
            names[count] = backends->paths[i];
            used[count++] = path;
        }
    }

    begin_family(page, "path_bytes_total", "Bytes that this agent's transfers moved on a path.");
    for (size_t i = 0; i < count; i++)
        for (size_t way = 0; way < 2; way++)
            write_sample(page, LABELS("path", names[i], "operation", operations[way]),
                         used[i]->bytes[way]);
    begin_family(page, "fallbacks_total", "Transfers that took a path as a faster one was denied.");
    for (size_t i = 0; i < count; i++)
        write_sample(page, LABELS("path", names[i]), used[i]->fallbacks);
    begin_family(page, "transfer_duration_seconds", "From the post to the end, if it was done.");
    for (size_t i = 0; i < count; i++)
        write_durations(page, names[i], used[i]);

    begin_family(page, "errors_total", "Transfers that failed, by their status.");
    for (unsigned status = 0; status < FAR_COUNT(sum->failed); status++)
        if (sum->failed[status])
            write_sample(page, LABELS("status", far_status_name(status)), sum->failed[status]);
}

static const char *hexadecimal(uint64_t number, char text[17])
{
    (void)snprintf(text, 17, "%016" PRIx64, number);
    return text;
}

/* A peer appears once a transfer has moved bytes. */
static void write_peers(struct page *page, far_peers *peers, bool paths)
{
    const far_peer *peer;
    far_lock(&peers->lock);
    for (size_t position = 0; (peer = far_table_next(&peers->by_incarnation, &position));) {
        char id[17];
        const char *path = atomic_load(&peer->last_path);
        hexadecimal(peer->identity.incarnation, id);
        if (path && paths)
            write_sample(page, LABELS("peer", peer->name, "incarnation", id, "path", path), 1);
        for (size_t i = 0; path && !paths && i < 2; i++)
            write_sample(page,
                         LABELS("peer", peer->name, "incarnation", id, "operation", operations[i]),
                         peer->bytes_done[i]);
    }
    far_unlock(&peers->lock);
}

static void write_rail(const struct page *page, const far_rail_info *rail, uint64_t value)
{
    char id[17];
    write_sample(page,
                 LABELS("peer", rail->peer, "incarnation", hexadecimal(rail->incarnation, id),
                        "path", rail->path, "rail", rail->name),
                 value);
}

static void write_rails(struct page *page, const far_rail_list *list)
{
    begin_family(page, "rail_up", "Whether the rail is given chunks.");
    for (size_t r = 0; r < list->count; r++)
        write_rail(page, &list->rails[r], list->rails[r].up != 0);
    for (size_t i = 0; i < FAR_COUNT(rail_metrics); i++) {
        begin_family(page, rail_metrics[i].name, rail_metrics[i].help);
        for (size_t r = 0; r < list->count; r++)
            write_rail(page, &list->rails[r], value_of(&list->rails[r], &rail_metrics[i]));
    }
}

static far_status make_text(far_agent *agent, const far_rail_list *rails, char **text)
{
    far_agent_info info = FAR_INIT(info);
    FAR_TRY(far_agent_describe(agent, &info));
    far_counters sum = {0};
    (void)far_workers_count(&agent->workers, &sum);

    char *made = NULL;
    size_t length;
    struct page page = {open_memstream(&made, &length), info.name, NULL};
    if (!page.out)
        return FAR_FAIL_MEMORY("the metrics");
    write_agent(&page, agent, &info);
    write_paths(&page, &agent->backends, &sum);
    begin_family(&page, "peer_path", "The path that last moved bytes to or from a peer.");
    write_peers(&page, &agent->peers, true);
    begin_family(&page, "peer_bytes_total", "Bytes read from a peer, or written to it.");
    write_peers(&page, &agent->peers, false);
    write_rails(&page, rails);
    bool failed = ferror(page.out);
    if (fclose(page.out) != 0 || failed || !made) {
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
    far_rail_list rails = {0};
    far_status status = far_rail_list_collect(&rails, agent);
    if (status == FAR_OK)
        status = make_text(agent, &rails, text);
    free(rails.rails);
    return status;
}
