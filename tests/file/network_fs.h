/* A stand-in for a network file system, on FUSE with its write-back cache. As with NFS, the kernel
 * sends the server a write with O_DIRECT at once, and keeps any other until it is flushed. */
#ifndef TESTS_FILE_NETWORK_FS_H
#define TESTS_FILE_NETWORK_FS_H

/* Starts a server whose one file is the existing file `stored`, which is what another host would
 * read. Returns the client's path to that file. Skips the case where FUSE cannot be mounted. */
const char *network_fs_serve(const char *stored);

#endif
