/* What a benchmark prints: rows on stdout, remarks and progress on stderr. */
#include "harness/bench.h"

#include "harness/table.h"
#include "json.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_OTHERS 0.2

static const char *const unit_names[] = {
    [BENCH_GB_PER_SECOND] = "GB/s",
    [BENCH_MICROSECONDS] = "us",
    [BENCH_PERCENT] = "%",
    [BENCH_BYTES] = "B",
};

static bool progress_shown;

static void clear_progress(void)
{
    if (progress_shown)
        (void)fputs("\r\033[K", stderr);
    progress_shown = false;
}

void bench_progress(const struct bench *bench, const char *what, size_t round, size_t rounds)
{
    clear_progress();
    if (!what || !isatty(STDERR_FILENO))
        return;
    if (bench->cases)
        (void)fprintf(stderr, "[%zu/%zu] ", bench->reported + 1, bench->cases);
    (void)fprintf(stderr, "%.50s", what);
    if (rounds)
        (void)fprintf(stderr, ", round %zu/%zu", round, rounds);
    progress_shown = true;
}

void bench_remark(const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    clear_progress();
    (void)fprintf(stderr, "farcopy: %s\n", text);
}

/* A detail that does not fit is still counted, so that bench_report can refuse the row. */
static void add_detail(struct bench_row *row, struct bench_detail detail, const char *text)
{
    if (row->detail_count < BENCH_MAX_DETAILS) {
        detail.text = text ? strdup(text) : NULL;
        row->details[row->detail_count] = detail;
    }
    row->detail_count++;
}

void bench_add_number(struct bench_row *row, const char *key, double number)
{
    add_detail(row, (struct bench_detail){key, BENCH_NUMBER, .number = number}, NULL);
}

void bench_add_text(struct bench_row *row, const char *key, const char *text)
{
    add_detail(row, (struct bench_detail){key, .type = BENCH_TEXT}, text);
}

void bench_add_json(struct bench_row *row, const char *key, const char *json)
{
    add_detail(row, (struct bench_detail){key, .type = BENCH_JSON}, json);
}

void bench_add_note(struct bench_row *row, const char *format, ...)
{
    char line[sizeof row->note];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    size_t used = strlen(row->note);
    (void)snprintf(row->note + used, sizeof row->note - used, "%s\n", line);
}

const char *bench_unit_name(enum bench_unit unit)
{
    return unit_names[unit];
}

bool bench_was_disturbed(const struct bench_row *row)
{
    return row->others > MOST_OTHERS && row->unit != BENCH_BYTES;
}

double bench_ratio(const struct bench_row *row)
{
    return row->unit == BENCH_GB_PER_SECOND ? row->value / row->baseline_value
                                            : row->baseline_value / row->value;
}

static bool has_load(const struct bench_row *row)
{
    return row->load.own > 0 || row->baseline_load.own > 0;
}

static void print_json(const struct bench *bench, const struct bench_row *row)
{
    struct json object = json_begin(stdout);
    json_text(&object, "scenario", bench->scenario);
    json_text(&object, "case", row->name);
    json_number(&object, "value", row->value);
    json_text(&object, "unit", unit_names[row->unit]);
    json_text(&object, "baseline", row->baseline);
    json_number(&object, "baseline_value", row->baseline_value);
    json_number(&object, "ratio", bench_ratio(row));
    json_flag(&object, "verified", row->verified);
    if (bench_was_disturbed(row))
        json_number(&object, "host_busy", row->others);
    if (row->target > 0)
        json_number(&object, "target_ratio", row->target);
    if (*row->path)
        json_text(&object, "path", row->path);
    if (has_load(row)) {
        json_number(&object, "cpu", row->load.own);
        json_number(&object, "peer_cpu", row->load.peer);
        json_number(&object, "baseline_cpu", row->baseline_load.own);
        json_number(&object, "baseline_peer_cpu", row->baseline_load.peer);
    }
    if (row->has_loss) {
        json_number(&object, "model_ms_per_gb", row->loss);
        json_number(&object, "baseline_model_ms_per_gb", row->baseline_loss);
    }
    for (size_t i = 0; i < row->detail_count; i++) {
        const struct bench_detail *detail = &row->details[i];
        if (detail->type == BENCH_NUMBER)
            json_number(&object, detail->key, detail->number);
        else if (detail->type == BENCH_TEXT && detail->text)
            json_text(&object, detail->key, detail->text);
        else
            json_raw(&object, detail->key, detail->text ? detail->text : "null");
    }
    json_end(&object);
    putchar('\n');
}

void bench_discard(struct bench_row *row)
{
    for (size_t i = 0; i < far_min(row->detail_count, BENCH_MAX_DETAILS); i++)
        free(row->details[i].text);
    row->detail_count = 0;
}

far_status bench_report(struct bench *bench, struct bench_row *row)
{
    far_status status = FAR_OK;
    clear_progress();
    row->others = bench_host_others(&bench->host);
    if (row->detail_count > BENCH_MAX_DETAILS)
        status = FAR_FAIL(FAR_ERR_LIMIT, "%s has over %d details", row->name, BENCH_MAX_DETAILS);
    else if (bench->json)
        print_json(bench, row);
    else
        table_print_row(bench, row);
    if (fflush(stdout) != 0)
        status = FAR_FAIL(FAR_ERR_IO, "cannot write the output");

    bench_discard(row);
    bench->reported++;
    bench->unverified += !row->verified;
    bench->disturbed += bench_was_disturbed(row);
    if (row->others > bench->most_others)
        bench->most_others = row->others;
    return status;
}
