/* Keeps a link's candidates in step with the addresses of both ends, and reports their results. */
#include "net/link/link.h"

#include <stdio.h>
#include <stdlib.h>

/* A working link looks for new addresses this often, and a link that is down for new routes. */
#define ADDRESS_PERIOD (250 * FAR_MILLISECOND)
#define ROUTE_PERIOD (2 * FAR_SECOND)

static far_net_candidate *take_candidate(far_net_candidate **list, const far_pairing *pairing)
{
    while (*list && !far_pairings_equal(&(*list)->pairing, pairing))
        list = &(*list)->next;
    far_net_candidate *candidate = *list;
    if (candidate)
        *list = candidate->next;
    return candidate;
}

/* Puts the candidates in the order of the pairings. If addresses have `changed`, candidates without
 * a pairing are freed, unless they carry a rail. */
static far_status merge(far_net_link *link, const far_pairings *pairings, bool changed)
{
    far_status status = FAR_OK;
    far_net_candidate *old = link->candidates;
    far_net_candidate **end = &link->candidates;
    for (const far_pairing *each = pairings->list; each < pairings->list + pairings->count;
         each++) {
        if (each->unrouted && !changed)
            continue; /* a route that is missing for the moment changes nothing */
        far_net_candidate *candidate = take_candidate(&old, each);
        if (!candidate && !(candidate = calloc(1, sizeof *candidate))) {
            status = FAR_FAIL_MEMORY("a peer's addresses");
            continue;
        }
        candidate->link = link;
        candidate->pairing = *each;
        candidate->withdrawn = false;
        candidate->rail = candidate->rail ? candidate->rail : far_net_rail_of(link, each);
        /* An address that is being dialled may have moved to the cards of a rail that is up. */
        if (candidate->rail && candidate->rail->candidate)
            far_dial_cancel(&candidate->dial);
        *end = candidate;
        end = &candidate->next;
    }
    for (far_net_candidate *candidate = old; candidate; candidate = old) {
        old = candidate->next;
        if (changed && !(candidate->rail && candidate->rail->candidate == candidate)) {
            far_dial_cancel(&candidate->dial);
            free(candidate);
            continue;
        }
        candidate->withdrawn |= changed;
        candidate->verified &= !changed;
        *end = candidate;
        end = &candidate->next;
    }
    *end = NULL;
    link->candidate_count = 0;
    FAR_NET_EACH_CANDIDATE (candidate, link)
        link->candidate_count++;
    return status;
}

/* If no pairing is left the old candidates stay, since their addresses may come back. */
far_status far_net_candidates_find(far_net_link *link)
{
    size_t length;
    const void *blob = far_link_latest_address(link->core, &length);
    far_net_listener *listener = &link->network->listener;
    far_pairings pairings = {.version = far_net_listener_refresh(listener)};
    far_status status = blob ? far_net_listener_pair(listener, blob, length, &pairings) : FAR_OK;
    bool changed = blob != link->address || pairings.version != link->interfaces_version;
    if (pairings.count > 0)
        status = merge(link, &pairings, changed);
    free(pairings.list);
    link->paired_at = far_now();
    if (status == FAR_ERR_NO_MEMORY)
        return status;
    const char *no_path_reason =
        blob ? "tcp: no allowed interface leads to any of the peer's addresses"
             : "tcp: the peer does not offer it";
    link->no_path_reason = link->candidates ? NULL : no_path_reason;
    link->offers_blocks = pairings.offers_blocks;
    link->address = blob;
    link->interfaces_version = pairings.version;
    return status;
}

bool far_net_candidates_outdated(far_net_link *link)
{
    size_t length;
    return far_link_latest_address(link->core, &length) != link->address ||
           far_net_listener_refresh(&link->network->listener) != link->interfaces_version;
}

void far_net_candidates_update(far_net_link *link, uint64_t now)
{
    if (link->rails_up > 0 && now < link->checked_at + ADDRESS_PERIOD)
        return;
    link->checked_at = now;
    bool changed = far_net_candidates_outdated(link);
    if (!changed && (link->rails_up > 0 || now < link->paired_at + ROUTE_PERIOD))
        return;
    if (far_net_candidates_find(link) != FAR_OK)
        far_log(FAR_LOG_WARN, "tcp: the addresses of '%s' stay as they were: %s",
                far_link_identity(link->core)->name, far_last_error());
    if (changed)
        far_link_changed(link->core);
}

const char *far_net_candidates_report(const far_net_link *link, const far_net_candidate *except,
                                      far_dial_report *report)
{
    *report = (far_dial_report){.used = 0};
    FAR_NET_EACH_CANDIDATE (candidate, link)
        if (candidate != except)
            far_dial_report_add(report, &candidate->dial, &candidate->pairing);
    return far_dial_report_end(report);
}

void far_net_diagnose(far_net_link *link)
{
    char text[FAR_MESSAGE_BYTES];
    text[0] = '\0';
    FAR_NET_EACH (rail, link->rails, link->rail_count)
        if (rail->stalling && (rail->candidate || link->rails_up == 0))
            (void)snprintf(text, sizeof text,
                           "the rail %s connects, but has carried no large packet: unless the "
                           "peer is stopped, check the MTU along it",
                           rail->name);
    far_dial_report report;
    if (!*text && link->rails_up == 0 && !link->failed)
        (void)snprintf(text, sizeof text, "%s", far_net_candidates_report(link, NULL, &report));
    if (*text || link->diagnosed)
        far_link_set_diagnosis(link->core, text);
    link->diagnosed = *text;
}
