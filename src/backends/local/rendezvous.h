/* Where agents on one host find each other. Each listens on an abstract Unix socket, which serves
 * its network namespace, and on one in the runtime directory, which serves whoever shares that. */
#ifndef FAR_LOCAL_RENDEZVOUS_H
#define FAR_LOCAL_RENDEZVOUS_H

#include "base/socket.h"

#include <limits.h>

#define FAR_HOST_BYTES 36

/* An agent's part of its metadata: a version, then these. */
typedef struct far_whereabouts {
    char host[FAR_HOST_BYTES]; /* the kernel's boot id */
    uint64_t network;          /* the inode of its network namespace, or 0 */
    char directory[PATH_MAX];
} far_whereabouts;

typedef struct far_rendezvous {
    far_whereabouts here;
    far_ports ports;
    char file[64]; /* in `here.directory`; empty if there is none */
    uint8_t address[sizeof(far_whereabouts) + 8];
    size_t address_length;
} far_rendezvous;

/* `directory` may be null. After an error too, it must be closed. */
far_status far_rendezvous_open(far_rendezvous *rendezvous, const far_identity *self,
                               const char *directory);
void far_rendezvous_close(far_rendezvous *rendezvous);

bool far_whereabouts_parse(const void *address, size_t length, far_whereabouts *there);

/* Gives a connected socket; FAR_PENDING if the agent's backlog is full; FAR_ERR_PEER_LOST if nobody
 * listens. */
far_status far_rendezvous_connect(const far_rendezvous *rendezvous, const far_identity *peer,
                                  const far_whereabouts *there, int *socket);

/* Whether another agent of the same name listens. */
bool far_rendezvous_has_successor(const far_rendezvous *rendezvous, const far_identity *peer,
                                  const far_whereabouts *there);

#endif
