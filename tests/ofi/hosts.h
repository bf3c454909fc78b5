/* Hosts with cards for the stand-in libfabric, which standin/standin.h describes. */
#ifndef TESTS_OFI_HOSTS_H
#define TESTS_OFI_HOSTS_H

/* Gives this process, and those that it starts, a sysfs with such cards until the case ends. */
void host_with(const char *card);

#endif
