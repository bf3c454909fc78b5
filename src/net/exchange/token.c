#include "net/exchange/token.h"

#include <farcopy/backend/crypto.h>
#include <farcopy/backend/link.h>

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <openssl/crypto.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define FILE_NAME ".farcopy-token"
#define DRAFT_SUFFIX ".XXXXXX"

enum { RANDOM_BYTES = 32, MOST_FILE_BYTES = 1024 };

static far_status derive(const char *token, size_t length, uint8_t *key)
{
    static const uint8_t label[FAR_SECRET_BYTES] = "farcopy listener 1";
    return far_proof_make(label, token, length, key);
}

/* `path` has room for PATH_MAX bytes. A service or a cron job may have no HOME. */
static far_status find_path(char *path)
{
    char strings[16384];
    struct passwd entry;
    struct passwd *found = NULL;
    const char *home = secure_getenv("HOME");
    if ((!home || !*home) && getpwuid_r(geteuid(), &entry, strings, sizeof strings, &found) == 0)
        home = found ? found->pw_dir : NULL;
    if (!home || *home != '/' || snprintf(path, PATH_MAX, "%s/" FILE_NAME, home) >= PATH_MAX)
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "this user has no home folder with an absolute path");
    return FAR_OK;
}

static far_status write_random_token(int file, const char *path)
{
    uint8_t random[RANDOM_BYTES];
    char text[2 * RANDOM_BYTES + 1];
    FAR_TRY(far_random(random, sizeof random));
    for (size_t i = 0; i < sizeof random; i++)
        (void)snprintf(text + 2 * i, 3, "%02x", random[i]);
    text[sizeof text - 1] = '\n';
    errno = ENOSPC; /* for a short write, which sets none */
    bool written = write(file, text, sizeof text) == sizeof text && fsync(file) == 0;
    far_status status = written ? FAR_OK : far_fail_errno(errno, "cannot write %s", path);
    OPENSSL_cleanse(random, sizeof random);
    OPENSSL_cleanse(text, sizeof text);
    return status;
}

/* The file gets its name only once it is whole and flushed. Of the processes that race to link
 * theirs, exactly one succeeds, also on NFS. There a link that was sent twice may give EEXIST
 * although it was made, which is as good. */
static far_status create_file(const char *path)
{
    char draft[PATH_MAX + sizeof DRAFT_SUFFIX];
    (void)snprintf(draft, sizeof draft, "%s" DRAFT_SUFFIX, path);
    int file = mkostemp(draft, O_CLOEXEC);
    if (file < 0)
        return far_fail_errno(errno, "cannot create %s", path);
    far_status status = write_random_token(file, path);
    (void)close(file); /* fsync has reported any error */
    if (status == FAR_OK && link(draft, path) != 0 && errno != EEXIST)
        status = far_fail_errno(errno, "cannot create %s", path);
    (void)unlink(draft); /* a draft that stays is as private as the file */
    return status;
}

/* Newlines at the end do not count, as in the shell's $(cat FILE). */
static far_status derive_from_file(int file, const char *path, uint8_t *key)
{
    struct stat about;
    if (fstat(file, &about) != 0)
        return far_fail_errno(errno, "cannot read %s", path);
    if (!S_ISREG(about.st_mode) || about.st_uid != geteuid())
        return FAR_FAIL(FAR_ERR_PERMISSION, "%s is not a plain file of this user", path);
    if (about.st_mode & (S_IRWXG | S_IRWXO))
        return FAR_FAIL(FAR_ERR_PERMISSION,
                        "%s is open to other users, so delete it to get a new one", path);

    char text[MOST_FILE_BYTES + 1];
    ssize_t length = TEMP_FAILURE_RETRY(read(file, text, sizeof text));
    if (length < 0)
        return far_fail_errno(errno, "cannot read %s", path);
    while (length > 0 && text[length - 1] == '\n')
        length--;
    far_status status =
        length == 0 || about.st_size > MOST_FILE_BYTES
            ? far_fail(FAR_ERR_INVALID, "%s must hold 1 to %d bytes", path, MOST_FILE_BYTES)
            : derive(text, (size_t)length, key);
    OPENSSL_cleanse(text, sizeof text);
    return status;
}

static far_status derive_from_home(uint8_t *key)
{
    /* A link could lead to a file whose text others know, and a pipe must not block. */
    const int flags = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
    char path[PATH_MAX];
    FAR_TRY(find_path(path));
    int file = open(path, flags);
    if (file < 0 && errno == ENOENT) {
        FAR_TRY(create_file(path));
        file = open(path, flags);
    }
    if (file < 0 && errno == ELOOP)
        return FAR_FAIL(FAR_ERR_PERMISSION, "%s is a symbolic link, and not a plain file", path);
    if (file < 0)
        return far_fail_errno(errno, "cannot open %s", path);
    far_status status = derive_from_file(file, path, key);
    (void)close(file); /* it was only read */
    return status;
}

far_status far_token_key(const char *given, uint8_t *key)
{
    const char *token = given && *given ? given : secure_getenv("FARCOPY_TOKEN");
    if (token && *token)
        return derive(token, strlen(token), key);
    far_status status = derive_from_home(key);
    if (status != FAR_OK)
        far_fail(status, "FARCOPY_TOKEN is not set, and the user's own token cannot be used: %s",
                 far_last_error());
    return status;
}
