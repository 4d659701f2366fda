/* Arguments: a model, and rows in CSV. An auction's 500 candidates have the last 9 fields, and its context the rest. */
#include <pyfmrt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { FIELDS = 39, CONTEXT = 30, ADS = 500, MOST = 100000 };
static char text[MOST * 400], *lines[MOST];
static unsigned char sizes[MOST][FIELDS];
static int32_t fields[FIELDS];

static double micros(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

/* Part of the timed work, as it is in a server. */
static void fill(pyfmrt_value *values, int row) {
    const char *at = lines[row];
    for (int i = 0; i < FIELDS; at += sizes[row][i++] + 1) values[i] = (pyfmrt_value){fields[i], 1, at, sizes[row][i], 0};
}

int main(int argc, char **argv) {
    pyfmrt_model *model;
    pyfmrt_candidates *ads;
    pyfmrt_value row[FIELDS], values[ADS][FIELDS - CONTEXT];
    size_t starts[ADS + 1] = {0};
    double scores[ADS], best[2] = {1e300, 1e300};
    int rows = 0, failed = 0;
    FILE *file = argc == 3 ? fopen(argv[2], "r") : NULL;
    if (!file || !fread(text, 1, sizeof text - 1, file) || pyfmrt_open(argv[1], &model, NULL)) return 1;
    char *at = text;
    strsep(&at, ",");
    for (int i = 0; i < FIELDS; i++) fields[i] = pyfmrt_field(model, strsep(&at, ",\n"));
    for (; *at && rows < MOST; rows++) {
        strsep(&at, ",");
        lines[rows] = at;
        for (int i = 0; i < FIELDS; i++) sizes[rows][i] = strlen(strsep(&at, ",\n"));
    }
    for (int i = 0; i < ADS; i++) {
        fill(row, i);
        memcpy(values[i], row + CONTEXT, sizeof values[i]);
        starts[i + 1] = starts[i] + FIELDS - CONTEXT;
    }
    if (pyfmrt_prepare(model, (pyfmrt_value *)values, starts, ADS, &ads, NULL)) return 1;
    for (int pass = 0; pass < 16; pass++) {
        int auction = pass >= 8, count = auction ? ADS : rows;
        double start = micros();
        for (int i = 0; i < count; i++) {
            fill(row, i);
            failed |= auction ? pyfmrt_score_candidates(model, row, CONTEXT, ads, NULL, 0, scores, NULL)
                              : pyfmrt_score(model, row, FIELDS, scores, NULL);
        }
        double each = (micros() - start) / count;
        if (each < best[auction]) best[auction] = each;
    }
    printf("%f %f\n", best[0], best[1]);
    return failed;
}
