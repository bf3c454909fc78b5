/* How agents on one host find each other. Each agent listens on two Unix sockets: an abstract one,
 * for peers in its network namespace, and one in the runtime directory, for peers that share that
 * directory. */
#ifndef FAR_SHM_RENDEZVOUS_H
#define FAR_SHM_RENDEZVOUS_H

#include <farcopy/backend/link.h>
#include <farcopy/backend/sockets.h>

#include <limits.h>

#define FAR_HOST_BYTES 36

/* This backend's part of an agent's metadata holds these fields. */
typedef struct far_shm_location {
    unsigned version;          /* FAR_SHM_VERSION */
    char host[FAR_HOST_BYTES]; /* the kernel's boot id */
    uint64_t network;          /* the inode of its network namespace, or 0 */
    char directory[PATH_MAX];
} far_shm_location;

typedef struct far_rendezvous {
    far_shm_location here;
    far_ports ports;
    char name[64];            /* of both sockets */
    char path[PATH_MAX + 64]; /* of the one in `here.directory`; empty if there is none */
    uint8_t address[sizeof(far_shm_location) + 8];
    size_t address_length;
} far_rendezvous;

/* `directory` may be null. The rendezvous must be closed even if this function fails. */
far_status far_rendezvous_open(far_rendezvous *rendezvous, const far_identity *self,
                               const char *directory);
void far_rendezvous_close(far_rendezvous *rendezvous);

bool far_shm_location_parse(const void *address, size_t length, far_shm_location *there);

/* Connects a socket to the peer. Returns FAR_PENDING if the peer's backlog is full, and
 * FAR_ERR_PEER_LOST if nobody listens. */
far_status far_rendezvous_connect(const far_rendezvous *rendezvous, const far_identity *peer,
                                  const far_shm_location *there, int *socket);

/* Returns whether another incarnation with the peer's name is listening. */
bool far_rendezvous_has_successor(const far_rendezvous *rendezvous, const far_identity *peer,
                                  const far_shm_location *there);

#endif
