/* The option `interfaces`, in the forms that NCCL_SOCKET_IFNAME and UCX_NET_DEVICES have.
 *
 * It is a list of names, prefixes, globs, addresses and subnets, or `all`. A ^ makes its item and
 * the later ones exclusions, and an = makes them whole names. A list of exclusions alone allows
 * everything else. */
#ifndef FAR_NET_INTERFACE_FILTER_H
#define FAR_NET_INTERFACE_FILTER_H

#include <farcopy/backend/common.h>

#include <ifaddrs.h>

/* Returns whether `entry`, which is one of `all`, passes the filter. */
bool far_interface_filter_allows(const char *filter, const struct ifaddrs *all,
                                 const struct ifaddrs *entry);

/* Gives FAR_ERR_INVALID if an item is malformed or nothing passes. An item that selects nothing
 * gets only a warning, since one list may serve hosts of several kinds. */
far_status far_interface_filter_check(const char *filter, const struct ifaddrs *all);

#endif
