/* `farcopy ping`: reads another process's memory on each path in turn, as a program would. The
 * other end hands out its metadata through a listener, so it uses two ports: that one and its
 * agent's. */
#include "command.h"
#include "diagnosis.h"
#include "flags.h"
#include "json.h"
#include "units.h"
#include "util/text.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/parse.h>
#include <farcopy/network.h>

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#define POOL_BYTES (16 * FAR_MIB)
#define MEASURING_TIME (250 * FAR_MILLISECOND)

enum { DEFAULT_PORT = 7100, MOST_RAILS = 128 };

static struct flag_value want_listen;
static struct flag_value timeout;
static struct flag_value want_json;

static const struct flag flags[] = {
    {"listen", FLAG_SWITCH, &want_listen, .help = "be the other end, until it is interrupted"},
    {"timeout", FLAG_DURATION, &timeout, .help = "how long to wait for each step", .preset = "3s",
     .min = FAR_MILLISECOND},
    {"json", FLAG_SWITCH, &want_json, .help = "print one JSON object a line"},
    {0},
};

struct ping {
    struct target target;
    far_agent *agent;
    uint64_t *pool;
    far_peer *peer;
    uint64_t remote; /* the address of the peer's pool */
    bool wrong_byte;
};

/* One line of the result. */
struct finding {
    const char *path;
    const char *rail; /* or null */
    bool works;
    double round_trip; /* these two are 0 where they were not measured */
    double bytes_per_second;
    const char *cause;
    const char *cure;
};

static uint64_t word_at(size_t index)
{
    return (index + 1) * UINT64_C(0x9e3779b97f4a7c15);
}

/* Causes and rails' names may hold a peer's text. */
static void print_text(const char *before, const char *text)
{
    char printable[4 * FAR_MESSAGE_BYTES];
    (void)far_copy_printable(printable, sizeof printable, text ? text : "");
    if (*printable)
        printf("%s%s", before, printable);
}

static void report(const struct finding *finding)
{
    if (want_json.given) {
        struct json row = json_begin(stdout);
        json_text(&row, "path", finding->path);
        if (finding->rail)
            json_text(&row, "rail", finding->rail);
        json_flag(&row, "works", finding->works);
        if (finding->round_trip > 0)
            json_number(&row, "round_trip_seconds", finding->round_trip);
        if (finding->bytes_per_second > 0)
            json_number(&row, "bytes_per_second", finding->bytes_per_second);
        json_text(&row, "cause", finding->cause ? finding->cause : "");
        json_text(&row, "cure", finding->cure ? finding->cure : "");
        json_end(&row);
    } else {
        printf("%-8s %-3s", finding->rail ? "  rail" : finding->path,
               finding->works ? "yes" : "no");
        print_text("  ", finding->rail);
        if (finding->bytes_per_second > 0)
            printf("  %sB/s", figure_of_count(finding->bytes_per_second).text);
        if (finding->round_trip > 0)
            printf(", and %s for 8 bytes", figure_of_seconds(finding->round_trip).text);
        print_text("  ", finding->cause);
        print_text("\n              ", finding->cure);
    }
    putchar('\n');
    (void)fflush(stdout); /* main checks the stream */
}

/* ---- The end that listens ---- */

static far_status serve(struct ping *ping, const sigset_t *signals)
{
    for (size_t i = 0; i < POOL_BYTES / sizeof *ping->pool; i++)
        ping->pool[i] = word_at(i);
    far_region *region;
    far_region_options read_only = {.size = sizeof read_only, .flags = FAR_REGION_NO_REMOTE_WRITE};
    FAR_TRY(far_region_register(ping->agent, ping->pool, POOL_BYTES, &read_only, &region));

    far_listener *listener;
    far_listener_options options = {.size = sizeof options,
                                    .host = *ping->target.host ? ping->target.host : NULL,
                                    .port = (uint32_t)ping->target.port};
    FAR_TRY(far_listener_create(ping->agent, &options, &listener));
    if (far_listener_port(listener, &options.port) == FAR_OK)
        printf("Listening on port %" PRIu32 ". On the other host, run: farcopy ping %s:%" PRIu32
               "\n",
               options.port, options.host ? options.host : "THIS-HOST", options.port);
    (void)fflush(stdout);
    (void)sigwait(signals, &(int){0});
    return far_listener_release(listener);
}

/* ---- The end that asks ---- */

/* Reads `bytes` again and again for `duration`, and gives the shortest time that one read took. */
static far_status time_reads(struct ping *ping, const char *path, uint64_t bytes, uint64_t duration,
                             double *seconds)
{
    far_transfer *transfer;
    far_transfer_options options = {
        .size = sizeof options, .timeout = timeout.at[0], .paths = path};
    FAR_TRY(far_transfer_create(ping->agent, FAR_READ,
                                &(far_block){(uintptr_t)ping->pool, bytes, 0}, ping->peer,
                                &(far_block){ping->remote, bytes, 0}, 1, &options, &transfer));
    memset(ping->pool, 0, bytes);
    far_error outcome = {FAR_OK, ""};
    uint64_t best = UINT64_MAX;
    for (uint64_t start = far_now(), now = start; !outcome.status && now - start <= duration;) {
        far_status status = far_transfer_post(transfer);
        far_error_keep(&outcome,
                       status == FAR_OK ? far_transfer_wait(transfer, FAR_FOREVER) : status);
        uint64_t before = now;
        now = far_now();
        best = far_min(best, now - before);
    }
    (void)far_transfer_release(transfer);
    FAR_TRY(far_error_raise(&outcome));
    for (size_t i = 0; i < bytes / sizeof *ping->pool; i++)
        if (ping->pool[i] != word_at(i)) {
            ping->wrong_byte = true;
            return FAR_FAIL(FAR_ERR_MISMATCH, "wrong bytes arrived at offset %zu",
                            i * sizeof *ping->pool);
        }
    *seconds = (double)best / FAR_SECOND;
    return FAR_OK;
}

/* A slow link gets a shorter read, so that it too is measured within a second or so. */
static far_status time_bulk(struct ping *ping, const char *path, double *bytes_per_second)
{
    uint64_t bytes = 64 * FAR_KIB;
    double seconds = 0;
    for (; bytes < POOL_BYTES; bytes *= 4) {
        FAR_TRY(time_reads(ping, path, bytes, 0, &seconds));
        if (seconds * FAR_SECOND > (double)MEASURING_TIME)
            break;
    }
    FAR_TRY(time_reads(ping, path, bytes, MEASURING_TIME, &seconds));
    *bytes_per_second = (double)bytes / seconds;
    return FAR_OK;
}

static void report_missing_rail(const char *address, const char *cure)
{
    report(&(struct finding){"tcp", address, .cause = "no connection was made", .cure = cure});
}

static void report_rails(struct ping *ping, const char *path)
{
    static far_rail_info rails[MOST_RAILS];
    size_t count = 0;
    size_t kept = 0;
    rails[0].size = sizeof *rails;
    (void)far_agent_rails(ping->agent, ping->peer, rails, MOST_RAILS, &count); /* then none shows */
    for (size_t i = 0; i < far_min(count, MOST_RAILS); i++) {
        if (strcmp(rails[i].path, path) != 0)
            continue;
        bool sound = rails[i].up && !rails[i].failures;
        report(&(struct finding){
            path, rails[i].name, sound, 0, (double)rails[i].speed,
            sound ? NULL : "it connected, and then went down",
            sound ? NULL : "Check that link, and that its MTU is the same at both ends."});
        rails[kept++] = rails[i];
    }
    if (strcmp(path, "tcp") == 0)
        diagnose_rails(ping->peer, rails, kept, report_missing_rail);
}

static bool try_path(struct ping *ping, const far_path_info *path)
{
    char cause[FAR_MESSAGE_BYTES];
    char cure[FAR_MESSAGE_BYTES] = "";
    struct finding finding = {path->name, .cause = path->detail, .cure = cure};
    if (path->available) {
        far_status status = time_reads(ping, path->name, sizeof *ping->pool, MEASURING_TIME / 10,
                                       &finding.round_trip);
        bool connected = status == FAR_OK;
        if (connected)
            status = time_bulk(ping, path->name, &finding.bytes_per_second);
        finding.works = status == FAR_OK;
        finding.cause = cause;
        (void)snprintf(cause, sizeof cause, "%s", finding.works ? "" : far_last_error());
        if (connected && status == FAR_ERR_TIMEOUT)
            finding.cure = "Small packets pass and large ones do not. Give both ends and the "
                           "switches between them the same MTU.";
        else if (!connected && strcmp(path->name, "tcp") == 0)
            diagnose_agent(&ping->target, ping->peer, cure);
    }
    report(&finding);
    report_rails(ping, path->name);
    return finding.works;
}

static far_status meet(struct ping *ping)
{
    void *blob;
    size_t length;
    far_fetch_options options = {.size = sizeof options, .timeout = timeout.at[0]};
    FAR_TRY(far_metadata_fetch(ping->target.host, (uint32_t)ping->target.port, &options, &blob,
                               &length));
    far_status status = far_peer_add(ping->agent, blob, length, &ping->peer);
    far_free(blob);
    FAR_TRY(status);

    size_t count;
    far_region_info region = FAR_INIT(region);
    FAR_TRY(far_peer_regions(ping->peer, &region, 1, &count));
    if (count != 1 || region.length != POOL_BYTES || !(region.flags & FAR_REGION_NO_REMOTE_WRITE))
        return FAR_FAIL(FAR_ERR_PEER_LOST, "what listens there is not `farcopy ping --listen`");
    ping->remote = region.address;
    return FAR_OK;
}

static bool joins_host_memory(const char *path)
{
    static const char *const others[] = {"cuda", "file", "gds", "s3"};
    for (size_t i = 0; i < FAR_COUNT(others); i++)
        if (strcmp(path, others[i]) == 0)
            return false;
    return true;
}

static far_status ask(struct ping *ping)
{
    far_status status = meet(ping);
    if (status != FAR_OK) {
        char cure[FAR_MESSAGE_BYTES];
        diagnose_listener(&ping->target, status, cure);
        report(&(struct finding){"listener", .cause = far_last_error(), .cure = cure});
        return FAR_FAIL(status, "the other end was not reached");
    }
    report(&(struct finding){"listener", .works = true});
    far_region *region;
    FAR_TRY(far_region_register(ping->agent, ping->pool, POOL_BYTES, NULL, &region));
    bool any = false;
    far_path_info path = FAR_INIT(path);
    for (size_t i = 0; far_agent_path(ping->agent, i, &path) == FAR_OK; i++)
        if (joins_host_memory(path.name))
            any |= try_path(ping, &path);
    if (ping->wrong_byte)
        return FAR_FAIL(FAR_ERR_MISMATCH, "a path gave wrong bytes");
    return any ? FAR_OK : FAR_FAIL(FAR_ERR_NO_PATH, "no path works");
}

/* ---- Both ---- */

/* The address may stand anywhere among the flags. This takes it out of `arguments`. */
static const char *take_address(int *count, char **arguments)
{
    for (int i = 0; i < *count; i++) {
        char *word = arguments[i];
        if (*word != '-' && (i == 0 || strcmp(arguments[i - 1], "--timeout") != 0)) {
            memmove(&arguments[i], &arguments[i + 1], (size_t)(--*count - i) * sizeof *arguments);
            return word;
        }
    }
    return NULL;
}

static far_status parse_target(const char *text, struct target *target)
{
    uint16_t port;
    target->port = DEFAULT_PORT;
    if (!text)
        return want_listen.given ? FAR_OK
                                 : FAR_FAIL(FAR_ERR_INVALID, "give HOST:PORT, or --listen");
    const char *digits = text + (*text == ':');
    if (want_listen.given && far_parse_port(digits, strlen(digits), &port))
        target->port = port;
    else if (!far_parse_host(text, strlen(text), target->host, sizeof target->host, &target->port))
        return FAR_FAIL(FAR_ERR_INVALID, "'%s' is not HOST or HOST:PORT", text);
    return FAR_OK;
}

int command_ping(int count, char **arguments)
{
    if (flags_ask_for_help(count, arguments)) {
        printf(
            "Usage: farcopy ping HOST[:PORT] [FLAGS]\n"
            "       farcopy ping --listen [[HOST:]PORT]\n\n"
            "Says for each path and rail whether it works, how fast, and if not, what to change.\n"
            "Give both ends the FARCOPY_ variables of your program. The port is %d by default.\n\n",
            DEFAULT_PORT);
        flags_print_help(flags);
        return EXIT_DONE;
    }
    struct ping ping = {0};
    const char *address = take_address(&count, arguments);
    if (flags_parse((const struct flag *[]){flags, NULL}, count, arguments) != FAR_OK ||
        parse_target(address, &ping.target) != FAR_OK)
        return command_misused("farcopy ping");

    sigset_t signals;
    (void)sigemptyset(&signals);
    (void)sigaddset(&signals, SIGINT);
    (void)sigaddset(&signals, SIGTERM);
    if (want_listen.given)
        (void)pthread_sigmask(SIG_BLOCK, &signals, NULL);

    /* The end that asks needs no fixed port, and on one host must not take the other's. */
    if (!want_listen.given)
        (void)unsetenv(
            "FARCOPY_PORTS"); /* NOLINT(concurrency-mt-unsafe): there is one thread yet */
    void *pool;
    if (far_memory_allocate(POOL_BYTES, &pool) != FAR_OK ||
        far_agent_create("farcopy-ping", NULL, &ping.agent) != FAR_OK)
        return command_failed();
    ping.pool = pool;
    far_status status = want_listen.given ? serve(&ping, &signals) : ask(&ping);
    int code = status == FAR_OK ? EXIT_DONE : command_failed();
    if (far_agent_destroy(ping.agent) != FAR_OK || far_memory_free(pool) != FAR_OK)
        return command_failed();
    return ping.wrong_byte ? EXIT_UNVERIFIED : code;
}
