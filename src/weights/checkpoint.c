#include "weights/checkpoint.h"

#include "weights/safetensors.h"

#include <farcopy/backend/array.h>
#include <farcopy/backend/bytes.h>
#include <farcopy/backend/fork.h>
#include <farcopy/file.h>

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define FILE_SUFFIX ".safetensors"
#define INDEX_SUFFIX ".safetensors.index.json"

/* A file begins with the length of its header. */
#define LENGTH_BYTES 8U

static bool ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text);
    return length >= strlen(suffix) && strcmp(text + length - strlen(suffix), suffix) == 0;
}

/* ---- Reading ---- */

/* O_NONBLOCK keeps a FIFO under that name from blocking the call. */
static far_status open_regular(const char *path, int *descriptor, struct stat *status)
{
    *descriptor = FAR_OWN(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (*descriptor < 0 || fstat(*descriptor, status) != 0)
        return far_fail_errno(errno, "cannot open it");
    if (!S_ISREG(status->st_mode))
        return FAR_FAIL(FAR_ERR_INVALID, "it is not a regular file");
    return fcntl(*descriptor, F_SETFL, 0) == 0 ? FAR_OK : far_fail_errno(errno, "fcntl");
}

static far_status read_at(int descriptor, void *bytes, size_t length, uint64_t offset)
{
    for (size_t done = 0; done < length;) {
        ssize_t got =
            pread(descriptor, (char *)bytes + done, length - done, (off_t)(offset + done));
        if (got == 0)
            return FAR_FAIL(FAR_ERR_METADATA, "it ends before its header does");
        if (got < 0 && errno != EINTR)
            return far_fail_errno(errno, "cannot read it");
        done += got > 0 ? (size_t)got : 0;
    }
    return FAR_OK;
}

/* The caller frees `*text`, even after a failure. */
static far_status read_text(int descriptor, uint64_t offset, uint64_t length, char **text)
{
    if (length > FAR_MAX_CHECKPOINT_HEADER)
        return FAR_FAIL(FAR_ERR_LIMIT,
                        "it describes its tensors in %" PRIu64 " bytes, of at most %u", length,
                        FAR_MAX_CHECKPOINT_HEADER);
    if (!(*text = malloc(length + 1)))
        return FAR_FAIL_MEMORY("a checkpoint's header");
    return read_at(descriptor, *text, length, offset);
}

static far_status read_header(far_checkpoint *self, int descriptor, uint64_t file_bytes)
{
    uint64_t length = 0;
    FAR_TRY(read_at(descriptor, &length, LENGTH_BYTES, 0));
    length = far_little_endian(length);
    if (!far_within(LENGTH_BYTES, length, file_bytes))
        return FAR_FAIL(FAR_ERR_METADATA, "it is no safetensors file, or it is cut short");
    char *text = NULL;
    far_block data = {LENGTH_BYTES + length, file_bytes - LENGTH_BYTES - length, 0};
    far_status status = read_text(descriptor, LENGTH_BYTES, length, &text);
    if (status == FAR_OK)
        status = far_safetensors_parse_header(text, length, data, &self->layouts);
    free(text);
    return status;
}

/* An index could otherwise have one large header parsed under any number of names. */
static far_status check_is_new(far_checkpoint *self, far_checkpoint_file *file)
{
    const struct stat *ours = &file->opened;
    uint64_t key = (uint64_t)ours->st_ino ^ (uint64_t)ours->st_dev << 40;
    const far_checkpoint_file *other = far_table_get(&self->by_inode, key);
    if (other && other->opened.st_ino == ours->st_ino && other->opened.st_dev == ours->st_dev)
        return FAR_FAIL(FAR_ERR_METADATA, "it is the same file as %s", other->path);
    return far_table_put(&self->by_inode, key, file);
}

static far_status open_file(far_checkpoint *self, far_agent *agent, far_checkpoint_file *file)
{
    far_region_info info = FAR_INIT(info);
    int descriptor = -1;
    far_status status = open_regular(file->path, &descriptor, &file->opened);
    if (status == FAR_OK)
        status = check_is_new(self, file);
    if (status == FAR_OK)
        status = read_header(self, descriptor, (uint64_t)file->opened.st_size);
    if (status == FAR_OK)
        status = far_file_register(agent, descriptor, NULL, &file->region);
    far_descriptor_close(descriptor);
    if (status != FAR_OK)
        return far_fail(status, "%s: %s", file->path, far_last_error());
    FAR_TRY(far_region_describe(file->region, &info));
    file->id = info.file;
    file->layout_end = self->layouts.length;
    return FAR_OK;
}

/* ---- Finding the files ---- */

/* The first `folder_length` characters of `folder` lead to the file. */
static far_status add_path(far_checkpoint *self, const char *folder, size_t folder_length,
                           const char *name)
{
    char *path;
    FAR_TRY(FAR_RESERVE(self->files, self->file_capacity, self->file_count + 1));
    bool lacks_slash = folder_length && folder[folder_length - 1] != '/';
    if (asprintf(&path, "%.*s%s%s", (int)folder_length, folder, lacks_slash ? "/" : "", name) < 0)
        return FAR_FAIL_MEMORY("a path");
    self->files[self->file_count++] = (far_checkpoint_file){.path = path};
    return FAR_OK;
}

static far_status add_indexed(far_checkpoint *self, const char *index)
{
    int descriptor = -1;
    struct stat opened = {0};
    char *text = NULL;
    const char **names = NULL;
    size_t count = 0;
    far_status status = open_regular(index, &descriptor, &opened);
    if (status == FAR_OK)
        status = read_text(descriptor, 0, (uint64_t)opened.st_size, &text);
    if (status == FAR_OK)
        status = far_safetensors_parse_index(text, (size_t)opened.st_size, &names, &count);
    const char *slash = strrchr(index, '/');
    for (size_t i = 0; status == FAR_OK && i < count; i++)
        status = add_path(self, index, slash ? (size_t)(slash - index) + 1 : 0, names[i]);
    far_descriptor_close(descriptor);
    free(names);
    free(text);
    return status == FAR_OK ? FAR_OK : far_fail(status, "%s: %s", index, far_last_error());
}

static far_status add_matching(far_checkpoint *self, const char *folder, const char *suffix)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, NULL, alphasort);
    if (count < 0)
        return far_fail_errno(errno, "cannot list %s", folder);
    far_status status = FAR_OK;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (status == FAR_OK && name[0] != '.' && ends_with(name, suffix))
            status = add_path(self, folder, strlen(folder), name);
        free(entries[i]);
    }
    free(entries);
    return status;
}

static far_status add_folder(far_checkpoint *self, const char *folder)
{
    FAR_TRY(add_matching(self, folder, INDEX_SUFFIX));
    if (self->file_count > 1)
        return FAR_FAIL(FAR_ERR_INVALID, "%s has several indexes, so name one of them", folder);
    if (self->file_count) {
        char *index = self->files[--self->file_count].path;
        far_status status = add_indexed(self, index);
        free(index);
        return status;
    }
    FAR_TRY(add_matching(self, folder, FILE_SUFFIX));
    return self->file_count ? FAR_OK
                            : FAR_FAIL(FAR_ERR_NOT_FOUND, "%s has no *" FILE_SUFFIX, folder);
}

static far_status open_files(far_checkpoint *self, const far_member *member, uint64_t until)
{
    const far_weights_options *options = &member->options;
    for (size_t i = 0; i < self->file_count; i++) {
        if (far_now() >= until)
            return FAR_FAIL(FAR_ERR_TIMEOUT, "the time ran out after %zu of %zu headers", i,
                            self->file_count);
        if (options->interrupted && options->interrupted(options->context))
            return FAR_FAIL(FAR_ERR_CANCELLED, "the load was interrupted");
        FAR_TRY(open_file(self, member->agent, &self->files[i]));
    }
    return FAR_OK;
}

far_status far_checkpoint_open(far_checkpoint *self, const far_member *member, const char *path,
                               uint64_t until)
{
    struct stat found;
    if (stat(path, &found) == 0 && S_ISDIR(found.st_mode))
        FAR_TRY(add_folder(self, path));
    else
        FAR_TRY(ends_with(path, ".json") ? add_indexed(self, path) : add_path(self, "", 0, path));
    FAR_TRY(open_files(self, member, until));

    /* The layouts have stopped moving only now. */
    uint8_t *storage = self->layouts.bytes;
    self->catalog = (far_catalog){.storage = storage, .of_files = true};
    self->layouts = (far_layout){0};
    for (size_t i = 0, start = 0; i < self->file_count; start = self->files[i++].layout_end) {
        far_layout layout = {storage ? storage + start : NULL, self->files[i].layout_end - start,
                             0};
        FAR_TRY(far_catalog_add(&self->catalog, &layout));
    }
    return far_catalog_finish(&self->catalog);
}

far_status far_checkpoint_check_unchanged(const far_checkpoint *self)
{
    for (const far_checkpoint_file *file = self->files; file < self->files + self->file_count;
         file++) {
        const struct stat *then = &file->opened;
        struct stat now;
        /* A file that was only removed has been read as it was. */
        if (stat(file->path, &now) == 0 &&
            (now.st_ino != then->st_ino || now.st_size != then->st_size ||
             now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
             now.st_mtim.tv_nsec != then->st_mtim.tv_nsec))
            return FAR_FAIL(FAR_ERR_STALE, "%s was written while it was read", file->path);
    }
    return FAR_OK;
}

void far_checkpoint_close(far_checkpoint *self)
{
    for (size_t i = 0; i < self->file_count; i++) {
        if (self->files[i].region)
            (void)far_region_deregister(self->files[i].region); /* the handle is good */
        free(self->files[i].path);
    }
    free(self->files);
    far_table_clear(&self->by_inode);
    free(self->layouts.bytes);
    far_catalog_clear(&self->catalog);
}
