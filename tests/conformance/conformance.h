/* One suite for the promises, which runs against every path. A path joins it with a file that
 * describes its setups and calls conformance_main; docs/testing.md has an example. */
#ifndef FAR_CONFORMANCE_CONFORMANCE_H
#define FAR_CONFORMANCE_CONFORMANCE_H

#include "harness/plan.h"

/* Where the owner of the remote side is. Cases that need more than a setup has are left out. */
typedef enum placement {
    OTHER_PROCESS = 0,
    OTHER_AGENT = 1, /* in the initiator's process */
    SAME_AGENT = 2,  /* reached with a null peer, as files are */
} placement;

/* Cases that match `cases`, a glob such as "fork_*" or "*_stopped_owner/read", are skipped. */
typedef struct exemption {
    const char *cases;
    const char *reason;
} exemption;

/* It must be a static object. */
typedef struct setup {
    const char *name;
    const char *path;    /* that transfers must report; "cma,ring" accepts either */
    bool fallback;       /* what they must report as that */
    const char *options; /* of every agent, as node_start takes them; may be null */
    placement placement;
    const medium *local;  /* the initiator's side */
    const medium *remote; /* the owner's */

    /* The rest is optional. */
    const char *(*unavailable)(void); /* why it cannot run on this machine, or null if it can */

    /* Runs in this process at the start of each case, so it may call test_setenv or test_defer. */
    void (*begin)(void);

    /* Starts each peer process in place of process_start(NULL). That is mostly the owner's, and in
     * the cases that stop or kill the initiator it is the initiator's. */
    process *(*start)(void);

    const exemption *exemptions; /* ends with a null `cases` */
} setup;

/* The whole of `main`. Cases are named SETUP/CASE, and SETUP/CASE/read or /write. */
int conformance_main(int argc, char **argv, const setup *setups, size_t count);

#endif
