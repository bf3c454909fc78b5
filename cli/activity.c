#include "activity.h"

#include <farcopy/backend/array.h>

#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool is(const struct sample *sample, const char *name)
{
    return strcmp(sample->name, name) == 0;
}

/* Finds the row that a sample's labels name, or adds it. */
static far_status find_row(struct activity *activity, const struct sample *sample,
                           enum row_kind kind, struct row **found)
{
    static const char *const naming[] = {[ROW_AGENT] = "agent",
                                         [ROW_PATH] = "path",
                                         [ROW_ERROR] = "status",
                                         [ROW_PEER] = "peer",
                                         [ROW_RAIL] = "rail"};
    struct row key = {.kind = kind};
    sample_label(sample, naming[kind], key.name, sizeof key.name);
    sample_label(sample, "incarnation", key.peer, sizeof key.peer);
    if (kind == ROW_RAIL)
        sample_label(sample, "path", key.path, sizeof key.path);
    for (size_t i = activity->count; i-- > 0;) {
        const struct row *row = *found = &activity->rows[i];
        if (row->kind == kind && strcmp(row->peer, key.peer) == 0 &&
            strcmp(row->name, key.name) == 0 &&
            (kind != ROW_RAIL || strcmp(row->path, key.path) == 0))
            return FAR_OK;
    }
    FAR_TRY(FAR_RESERVE(activity->rows, activity->capacity, activity->count + 1));
    for (size_t i = 0; i < COLUMNS; i++)
        key.values[i] = kind == ROW_AGENT ? 0 : NAN;
    *found = &activity->rows[activity->count++];
    **found = key;
    return FAR_OK;
}

static void add(struct row *row, enum column column, double amount)
{
    row->values[column] = (isnan(row->values[column]) ? 0 : row->values[column]) + amount;
}

static void add_bytes(struct row *row, const struct sample *sample, double seconds)
{
    char operation[8];
    sample_label(sample, "operation", operation, sizeof operation);
    add(row, strcmp(operation, "read") == 0 ? COLUMN_READ : COLUMN_WRITTEN,
        sample->growth / seconds);
    add(row, COLUMN_BYTES, sample->value);
}

static void add_bucket(struct row *row, const struct sample *sample)
{
    char text[32];
    sample_label(sample, "le", text, sizeof text);
    double bound = strtod(text, NULL);
    for (struct bucket *bucket = row->buckets; bucket < row->buckets + MOST_BUCKETS; bucket++)
        if (bucket->bound == 0 || bucket->bound == bound) {
            bucket->bound = bound;
            bucket->count += sample->growth;
            return;
        }
}

static void apply(struct row *row, const struct sample *sample, double seconds)
{
    if (is(sample, "farcopy_path_bytes_total") || is(sample, "farcopy_peer_bytes_total")) {
        add_bytes(row, sample, seconds);
    } else if (is(sample, "farcopy_served_bytes_total")) {
        add(row, COLUMN_SERVED, sample->growth / seconds);
        add(row, COLUMN_BYTES, sample->value);
    } else if (is(sample, "farcopy_rail_bytes_total")) {
        row->bytes_per_second = sample->growth / seconds;
        add(row, COLUMN_BYTES, sample->value);
    } else if (is(sample, "farcopy_transfer_duration_seconds_bucket")) {
        add_bucket(row, sample);
    } else if (is(sample, "farcopy_transfer_duration_seconds_count")) {
        add(row, COLUMN_TRANSFERS, sample->growth / seconds);
    } else if (is(sample, "farcopy_fallbacks_total")) {
        add(row, COLUMN_FALLBACKS, sample->value);
    } else if (is(sample, "farcopy_errors_total") || is(sample, "farcopy_rail_failures_total")) {
        add(row, COLUMN_ERRORS, sample->value);
    } else if (is(sample, "farcopy_peer_path")) {
        sample_label(sample, "path", row->path, sizeof row->path);
    } else if (is(sample, "farcopy_rail_up")) {
        row->up = sample->value != 0;
    }
}

static enum row_kind kind_of(const struct sample *sample)
{
    static const struct {
        const char *label;
        enum row_kind kind;
    } kinds[] = {{"rail", ROW_RAIL}, {"peer", ROW_PEER}, {"status", ROW_ERROR}, {"path", ROW_PATH}};
    for (size_t i = 0; i < FAR_COUNT(kinds); i++) {
        char value[8];
        sample_label(sample, kinds[i].label, value, sizeof value);
        if (*value)
            return kinds[i].kind;
    }
    return ROW_AGENT;
}

static double quantile(const struct row *row, double share)
{
    double total = 0;
    for (size_t i = 0; i < MOST_BUCKETS; i++)
        total = fmax(total, row->buckets[i].count);
    for (size_t i = 0; total > 0 && i < MOST_BUCKETS; i++)
        if (row->buckets[i].count >= share * total)
            return row->buckets[i].bound;
    return NAN;
}

far_status activity_of(const struct samples *samples, double seconds, struct activity *activity)
{
    for (size_t i = 0; i < samples->count; i++) {
        const struct sample *sample = &samples->each[i];
        enum row_kind kind = kind_of(sample);
        struct row *row;
        FAR_TRY(find_row(activity, sample, kind, &row));
        apply(row, sample, seconds);
        /* The agent's row is the sum of its paths and its errors. */
        if (kind == ROW_PATH || kind == ROW_ERROR)
            apply(&activity->rows[0], sample, seconds);
    }
    for (size_t i = 0; i < activity->count; i++) {
        activity->rows[i].values[COLUMN_MEDIAN] = quantile(&activity->rows[i], 0.5);
        activity->rows[i].values[COLUMN_P99] = quantile(&activity->rows[i], 0.99);
    }
    return FAR_OK;
}
