/* Keeps a link's candidates in step with the addresses of both ends, and reports their results. */
#include "backends/tcp/link.h"

#include <stdio.h>
#include <stdlib.h>

/* A working link looks for new addresses this often, and a link that is down for new routes. */
#define ADDRESS_PERIOD (250 * FAR_MILLISECOND)
#define ROUTE_PERIOD (2 * FAR_SECOND)

static far_tcp_way *take_way(far_tcp_way **list, const far_pairing *pairing)
{
    while (*list && !far_pairings_equal(&(*list)->pairing, pairing))
        list = &(*list)->next;
    far_tcp_way *way = *list;
    if (way)
        *list = way->next;
    return way;
}

/* Puts the candidates in the order of the pairings. If addresses have `changed`, candidates without
 * a pairing are freed, unless they carry a rail. */
static far_status merge(far_tcp_link *link, const far_pairings *pairings, bool changed)
{
    far_status status = FAR_OK;
    far_tcp_way *old = link->ways;
    far_tcp_way **end = &link->ways;
    for (const far_pairing *each = pairings->list; each < pairings->list + pairings->count;
         each++) {
        if (each->unrouted && !changed)
            continue; /* a route that is missing for the moment changes nothing */
        far_tcp_way *way = take_way(&old, each);
        if (!way && !(way = calloc(1, sizeof *way))) {
            status = FAR_FAIL_MEMORY("a peer's addresses");
            continue;
        }
        way->link = link;
        way->pairing = *each;
        way->withdrawn = false;
        way->rail = way->rail ? way->rail : far_tcp_rail_of(link, each);
        *end = way;
        end = &way->next;
    }
    for (far_tcp_way *way = old; way; way = old) {
        old = way->next;
        if (changed && !(way->rail && way->rail->way == way)) {
            far_dial_cancel(&way->dial);
            free(way);
            continue;
        }
        way->withdrawn |= changed;
        way->proven &= !changed;
        *end = way;
        end = &way->next;
    }
    *end = NULL;
    link->way_count = 0;
    FAR_TCP_EACH_WAY (way, link)
        link->way_count++;
    return status;
}

/* If no pairing is left the old candidates stay, since their addresses may come back. */
static far_status pair(far_tcp_link *link, bool changed)
{
    size_t length;
    const void *blob = far_link_latest_address(link->core, &length);
    far_station *station = &link->tcp->station;
    far_pairings pairings = {.version = far_station_refresh(station)};
    far_status status = blob ? far_station_pair(station, blob, length, &pairings) : FAR_OK;
    changed |= blob != link->address || pairings.version != link->interfaces_version;
    if (pairings.count > 0)
        status = merge(link, &pairings, changed);
    free(pairings.list);
    link->paired_at = far_now();
    if (status == FAR_ERR_NO_MEMORY)
        return status;
    const char *absence = blob ? "tcp: no allowed interface leads to any of the peer's addresses"
                               : "tcp: the peer does not offer it";
    link->absence = link->ways ? NULL : absence;
    link->address = blob;
    link->interfaces_version = pairings.version;
    return status;
}

far_status far_tcp_ways_find(far_tcp_link *link)
{
    return pair(link, true);
}

bool far_tcp_ways_outdated(far_tcp_link *link)
{
    size_t length;
    return far_link_latest_address(link->core, &length) != link->address ||
           far_station_refresh(&link->tcp->station) != link->interfaces_version;
}

void far_tcp_ways_update(far_tcp_link *link, uint64_t now)
{
    if (link->rails_up > 0 && now < link->checked_at + ADDRESS_PERIOD)
        return;
    link->checked_at = now;
    bool changed = far_tcp_ways_outdated(link);
    if (!changed && (link->rails_up > 0 || now < link->paired_at + ROUTE_PERIOD))
        return;
    if (pair(link, changed) != FAR_OK)
        far_log(FAR_LOG_WARN, "tcp: the addresses of '%s' stay as they were: %s",
                far_link_identity(link->core)->name, far_last_error());
    if (changed)
        far_link_changed(link->core);
}

void far_tcp_ways_free(far_tcp_link *link)
{
    for (far_tcp_way *way; (way = link->ways); free(way))
        link->ways = way->next;
}

const char *far_tcp_ways_report(const far_tcp_link *link, const far_tcp_way *except,
                                far_dial_report *report)
{
    *report = (far_dial_report){.used = 0};
    FAR_TCP_EACH_WAY (way, link)
        if (way != except)
            far_dial_report_add(report, &way->dial, &way->pairing);
    return far_dial_report_end(report);
}

void far_tcp_diagnose(far_tcp_link *link)
{
    char text[FAR_MESSAGE_BYTES];
    text[0] = '\0';
    FAR_TCP_EACH (rail, link->rails, link->rail_count)
        if (rail->stalling && (rail->way || link->rails_up == 0))
            (void)snprintf(text, sizeof text,
                           "the rail %s connects, but has carried no large packet: unless the "
                           "peer is stopped, check the MTU along it",
                           rail->name);
    far_dial_report report;
    if (!*text && link->rails_up == 0 && !link->judged)
        (void)snprintf(text, sizeof text, "%s", far_tcp_ways_report(link, NULL, &report));
    if (*text || link->diagnosed)
        far_link_set_diagnosis(link->core, text);
    link->diagnosed = *text;
}
