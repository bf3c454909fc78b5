#include "backends/shm/rendezvous.h"

#include "backends/shm/message.h"

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/fork.h>
#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/parse.h>

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum {
    /* A socket's name begins with the hash of its agent's name. */
    NAME_DIGITS = 16,
    FILE_NAME_LENGTH = 38,      /* HASH-INCARNATION.sock */
    SECONDS_BEFORE_CLEARING = 5 /* a new file exists for a moment before its socket answers */
};

enum socket_use { BIND, CONNECT };

static void name_socket(const far_identity *identity, char *name, size_t size)
{
    (void)snprintf(name, size, "%016" PRIx64 "-%016" PRIx64 ".sock", far_hash_text(identity->name),
                   identity->incarnation);
}

/* Makes a socket and binds or connects it to `name`, which is abstract if `directory` is null.
 * Returns it, or -1 with errno set. */
static int open_socket(int type, enum socket_use use, const char *directory, const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t room = sizeof address.sun_path;
    int length;
    int folder = -1;
    if (!directory) {
        length = 1 + snprintf(address.sun_path + 1, room - 1, "farcopy-%s", name);
    } else if ((size_t)(length = snprintf(address.sun_path, room, "%s/%s", directory, name)) >=
               room) {
        folder = open(directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
        if (folder < 0)
            return -1;
        length = snprintf(address.sun_path, room, "/proc/self/fd/%d/%s", folder, name);
    }

    int made = FAR_OWN(socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + (size_t)length);
    const struct sockaddr *at = (const struct sockaddr *)&address;
    if (made >= 0 && (use == BIND ? bind(made, at, size) : connect(made, at, size)) != 0) {
        far_descriptor_close(made);
        made = -1;
    }
    far_descriptor_close(folder);
    return made;
}

/* ---- The directory ---- */

/* Returns the error of connecting a datagram socket. A live listener refuses that type with
 * EPROTOTYPE, and its agent notices nothing. */
static int probe_socket(const char *directory, const char *name)
{
    int made = open_socket(SOCK_DGRAM, CONNECT, directory, name);
    int error = made < 0 ? errno : 0;
    far_descriptor_close(made);
    return error;
}

static bool is_socket_name(const char *name)
{
    return strlen(name) == FILE_NAME_LENGTH && name[NAME_DIGITS] == '-' &&
           strspn(name, "0123456789abcdef-") == FILE_NAME_LENGTH - strlen(".sock") &&
           strcmp(name + FILE_NAME_LENGTH - strlen(".sock"), ".sock") == 0;
}

/* Removes the socket files that killed agents have left. */
static void clear_directory(const char *directory)
{
    DIR *listing = opendir(directory);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        struct stat file;
        if (is_socket_name(entry->d_name) &&
            fstatat(dirfd(listing), entry->d_name, &file, AT_SYMLINK_NOFOLLOW) == 0 &&
            S_ISSOCK(file.st_mode) && time(NULL) - file.st_ctime > SECONDS_BEFORE_CLEARING &&
            probe_socket(directory, entry->d_name) == ECONNREFUSED)
            /* Another process may have removed the file first. */
            (void)unlinkat(dirfd(listing), entry->d_name, 0);
    }
    (void)closedir(listing);
}

static bool has_other_incarnation(const char *directory, const char *name, const char *own_name)
{
    DIR *listing = *directory ? opendir(directory) : NULL;
    if (!listing)
        return false;
    bool found = false;
    for (const struct dirent *entry; !found && (entry = readdir(listing));)
        found = is_socket_name(entry->d_name) && strncmp(entry->d_name, name, NAME_DIGITS) == 0 &&
                strcmp(entry->d_name, name) != 0 && strcmp(entry->d_name, own_name) != 0 &&
                probe_socket(directory, entry->d_name) == EPROTOTYPE;
    (void)closedir(listing);
    return found;
}

bool far_rendezvous_has_successor(const far_rendezvous *rendezvous, const far_identity *peer,
                                  const far_shm_location *there)
{
    char name[sizeof rendezvous->name];
    name_socket(peer, name, sizeof name);
    return has_other_incarnation(rendezvous->here.directory, name, rendezvous->name) ||
           has_other_incarnation(there->directory, name, rendezvous->name);
}

static far_status prepare_directory(const char *given, char *directory)
{
    char preset[64];
    (void)snprintf(preset, sizeof preset, "/dev/shm/farcopy-%u", (unsigned)geteuid());
    const char *wanted = given ? given : preset;
    if ((mkdir(wanted, 0700) != 0 && errno != EEXIST) || !realpath(wanted, directory))
        return far_fail_errno(errno, "cannot make the runtime directory %s", wanted);

    /* Another user could have created the default directory first. */
    struct stat folder;
    if (!given && (lstat(wanted, &folder) != 0 || !S_ISDIR(folder.st_mode) ||
                   folder.st_uid != geteuid() || folder.st_mode & (S_IWGRP | S_IWOTH)))
        return FAR_FAIL(FAR_ERR_PERMISSION, "%s is not a directory of this user alone", wanted);
    return FAR_OK;
}

/* ---- Listening ---- */

static far_status listen_at(far_rendezvous *rendezvous, const char *directory)
{
    int made = open_socket(SOCK_SEQPACKET, BIND, directory, rendezvous->name);
    if (made >= 0 && listen(made, SOMAXCONN) == 0) {
        rendezvous->ports.descriptors[rendezvous->ports.count++] = made;
        return FAR_OK;
    }
    far_descriptor_close(made);
    return far_fail_errno(errno, "cannot listen in %s",
                          directory ? directory : "the abstract namespace of Unix sockets");
}

static far_status listen_in_directory(far_rendezvous *rendezvous, const char *given)
{
    static atomic_flag cleared = ATOMIC_FLAG_INIT;
    char directory[sizeof rendezvous->here.directory];
    FAR_TRY(prepare_directory(given, directory));
    if (!atomic_flag_test_and_set(&cleared))
        clear_directory(directory);
    FAR_TRY(listen_at(rendezvous, directory));
    (void)snprintf(rendezvous->here.directory, sizeof directory, "%s", directory);
    (void)snprintf(rendezvous->path, sizeof rendezvous->path, "%s/%s", directory, rendezvous->name);

    /* The directory's mode controls who may connect, and the secret controls who is accepted. */
    (void)chmod(rendezvous->path, 0666);
    return FAR_OK;
}

static void describe_here(far_rendezvous *rendezvous)
{
    far_shm_location *here = &rendezvous->here;
    char text[FAR_HOST_BYTES + 2] = "";
    struct stat network;
    /* Without /proc, the host's name stands in for the boot id. The handshake catches a wrong
     * guess. */
    if (!far_read_text("/proc/sys/kernel/random/boot_id", text, sizeof text))
        (void)gethostname(text, sizeof text - 1);
    memcpy(here->host, text, sizeof here->host);
    if (stat("/proc/thread-self/ns/net", &network) == 0)
        here->network = network.st_ino;

    far_writer writer = {.buffer = rendezvous->address, .capacity = sizeof rendezvous->address};
    size_t length = strlen(here->directory);
    far_write_number(&writer, FAR_SHM_VERSION, 2);
    far_write_bytes(&writer, here->host, sizeof here->host);
    far_write_number(&writer, here->network, 8);
    far_write_number(&writer, length, 2);
    far_write_bytes(&writer, here->directory, length);
    rendezvous->address_length = writer.used;
}

far_status far_rendezvous_open(far_rendezvous *rendezvous, const far_identity *self,
                               const char *directory)
{
    name_socket(self, rendezvous->name, sizeof rendezvous->name);
    FAR_TRY(listen_at(rendezvous, NULL));
    far_status status = listen_in_directory(rendezvous, directory);
    if (status != FAR_OK && directory)
        return far_fail(status, "runtime_dir (FARCOPY_RUNTIME_DIR): %s", far_last_error());
    if (status == FAR_ERR_LIMIT || status == FAR_ERR_NO_MEMORY)
        return status;
    if (status != FAR_OK)
        far_log(FAR_LOG_INFO, "only this network namespace can reach the agent on this host: %s",
                far_last_error());
    describe_here(rendezvous);
    return FAR_OK;
}

void far_rendezvous_close(far_rendezvous *rendezvous)
{
    if (*rendezvous->path)
        (void)unlink(rendezvous->path); /* the directory may be gone */
    far_ports_close(&rendezvous->ports);
}

/* ---- Connecting ---- */

/* A later version may add fields at the end. */
bool far_shm_location_parse(const void *address, size_t length, far_shm_location *there)
{
    far_reader reader = {address, length, !address};
    there->version = (unsigned)far_read_number(&reader, 2);
    const uint8_t *host = far_read_bytes(&reader, sizeof there->host);
    there->network = far_read_number(&reader, 8);
    size_t directory_length = far_read_number(&reader, 2);
    const uint8_t *directory = far_read_bytes(&reader, directory_length);
    if (reader.failed || directory_length >= sizeof there->directory)
        return false;
    memcpy(there->host, host, sizeof there->host);
    memcpy(there->directory, directory, directory_length);
    there->directory[directory_length] = '\0';
    return true;
}

far_status far_rendezvous_connect(const far_rendezvous *rendezvous, const far_identity *peer,
                                  const far_shm_location *there, int *socket)
{
    /* A container may have the shared directory under another name than its peer. */
    const char *const places[] = {NULL, rendezvous->here.directory, there->directory};
    char name[sizeof rendezvous->name];
    name_socket(peer, name, sizeof name);
    for (size_t i = 0; i < FAR_COUNT(places); i++) {
        if (places[i] && !*places[i])
            continue;
        int made = open_socket(SOCK_SEQPACKET, CONNECT, places[i], name);
        if (made >= 0) {
            *socket = made;
            return FAR_OK;
        }
        if (errno == EAGAIN)
            return FAR_PENDING;
        if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS)
            return far_fail_errno(errno, "cannot connect to '%s'", peer->name);
    }
    return FAR_FAIL(FAR_ERR_PEER_LOST, "'%s' does not listen on this host", peer->name);
}
