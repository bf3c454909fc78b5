#include "harness/table.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { WIDTH = 100, LEAST_ROOM = 10, CASE_WIDTH = 28, NOTE_INDENT = 4, LEGEND_INDENT = 12 };

static size_t room_from(int column)
{
    return column < WIDTH - LEAST_ROOM ? (size_t)(WIDTH - column) : LEAST_ROOM;
}

/* Prints `length` bytes from the column `at` on, and ends the line. What does not fit goes on
 * below, from the column `indent`. */
static void print_wrapped(const char *text, size_t length, int at, int indent)
{
    for (size_t room = room_from(at); length > room; room = room_from(indent)) {
        const char *space = memrchr(text + 1, ' ', room);
        size_t taken = space ? (size_t)(space - text) : room;
        printf("%.*s\n%*s", (int)taken, text, indent, "");
        text += taken + (space != NULL);
        length -= taken + (space != NULL);
    }
    printf("%.*s\n", (int)length, text);
}

/* Returns the decimals that show about three significant digits, and 0 for a whole or large
 * number. */
static int decimals_for(double value)
{
    if (value >= 100 || value == floor(value))
        return 0;
    return value >= 10 ? 1 : value >= 1 ? 2 : value >= 0.1 ? 3 : 4;
}

struct cell {
    char text[32];
};

static struct cell format_number(const char *before, double value, int decimals)
{
    struct cell cell;
    if (value >= 1e6 && isfinite(value))
        (void)snprintf(cell.text, sizeof cell.text, "%s%.*fM", before, value < 1e7, value / 1e6);
    else
        (void)snprintf(cell.text, sizeof cell.text, "%s%.*f", before, decimals, value);
    return cell;
}

static struct cell format_value(double value)
{
    return format_number("", value, decimals_for(value));
}

static struct cell format_ratio(const char *before, double ratio)
{
    return format_number(before, ratio, ratio < 10 ? 2 : ratio < 100);
}

static void format_cost(char *text, size_t size, const struct bench_row *row)
{
    double cores = row->load.own + row->load.peer;
    double baseline = row->baseline_load.own + row->baseline_load.peer;
    *text = '\0';
    if (row->has_loss)
        (void)snprintf(text, size, "%.2f/%.2f", row->loss, row->baseline_loss);
    else if (!row->shows_loss && (cores > 0 || baseline > 0))
        (void)snprintf(text, size, "%.*f/%.*f", cores < 9.95, cores, baseline < 9.95, baseline);
}

static void print_notes(const char *notes)
{
    while (*notes) {
        size_t length = strcspn(notes, "\n");
        print_wrapped(notes, length, printf("%*s", NOTE_INDENT, ""), 2 * NOTE_INDENT);
        notes += length + (notes[length] != '\0');
    }
}

void table_print_row(struct bench *bench, const struct bench_row *row)
{
    int cost_width = row->shows_loss ? 11 : 7;
    if (bench->reported == 0)
        printf("%-*s %-6s %7s      %8s %6s %6s %*s  method\n", CASE_WIDTH, "case", "path",
               "farcopy", "baseline", "ratio", "target", cost_width,
               row->shows_loss ? "loss" : "cores");
    double ratio = bench_ratio(row);
    struct cell target = {""};
    if (row->target > 0)
        target = format_ratio(ratio < row->target ? "<" : "", row->target);
    char cost[48];
    format_cost(cost, sizeof cost, row);
    bench->shows_loss = row->shows_loss;

    bool apart = strlen(row->name) > CASE_WIDTH;
    if (apart)
        print_wrapped(row->name, strlen(row->name), 0, 0);
    int at = printf("%-*s %-6s %7s %-4s %8s %6s%c%6s %*s  ", CASE_WIDTH, apart ? "" : row->name,
                    row->path, format_value(row->value).text, bench_unit_name(row->unit),
                    format_value(row->baseline_value).text, format_ratio("", ratio).text,
                    bench_was_disturbed(row) ? '?' : ' ', target.text, cost_width, cost);
    print_wrapped(row->baseline, strlen(row->baseline), at, at);
    if (!row->verified)
        print_notes("NOT VERIFIED");
    print_notes(row->note);
}

static void explain(const char *word, const char *meaning)
{
    print_wrapped(meaning, strlen(meaning), printf("%-*s", LEGEND_INDENT, word), LEGEND_INDENT);
}

void table_print_legend(const struct bench *bench)
{
    putchar('\n');
    explain("baseline",
            "the same work without farcopy, in the same unit, by the method on the right");
    explain("ratio", "how many times better farcopy did; below 1 it did worse");
    explain("target", "the least ratio that farcopy aims for; < marks a miss");
    if (bench->shows_loss)
        explain("loss", "milliseconds that the model loses for each GB, with farcopy/the baseline");
    else
        explain("cores", "processors kept busy at both ends, by farcopy/the baseline");
    if (bench->legend)
        explain(bench->legend[0], bench->legend[1]);
    if (!bench->disturbed)
        return;
    char text[256];
    (void)snprintf(text, sizeof text,
                   "the host was too busy to judge %zu of %zu cases: other programs or guests took "
                   "up to %.0f%% of the processors' time, so run again when it is quiet",
                   bench->disturbed, bench->reported, 100 * bench->most_others);
    explain("?", text);
}
