/* libpyfmrt scores pyfmrt's models from C and C++. docs/reference/c-library.md is the manual.
 *
 * No call aborts, exits or prints. Any number of threads may share a model and its candidates, and all calls but
 * pyfmrt_close and pyfmrt_free_candidates may run at once. No call keeps a pointer that it is given.
 */
#ifndef PYFMRT_H
#define PYFMRT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pyfmrt_model pyfmrt_model;
typedef struct pyfmrt_candidates pyfmrt_candidates;

/* A call that fails writes the cause here. The pointer to it may be NULL. */
typedef struct {
    char message[256];
} pyfmrt_error;

typedef struct {
    int32_t field;    /* from pyfmrt_field. Repeat it for several tokens, or for the numbers of a vector */
    float weight;     /* 1 for an ordinary value. 0 leaves the value out */
    const char *text; /* the value in UTF-8, as it stands in a file, or NULL to give `number` */
    size_t size;      /* of `text`, which needs no terminator. Empty text is a missing value */
    double number;    /* NaN is a missing value */
} pyfmrt_value;

/* For the rows of libffm, libFM and xLearn, whose fields have numbers. Their `field:id:value` is
 * {PYFMRT_NUMBERED(field), value, NULL, 0, id}, and `id:value` has the field 0. An id may also be text. A row is
 * numbered throughout or not at all. In an auction, a numbered candidate's values join the context's, and hide none. */
#define PYFMRT_NUMBERED(field) ((int32_t)(field) < 0 || (int32_t)(field) == INT32_MAX ? -1 : -2 - (int32_t)(field))

/* What the calls return. */
enum {
    PYFMRT_OK = 0,
    PYFMRT_BAD_ARGUMENT = 1, /* such as a NULL pointer, or an index beyond the candidates */
    PYFMRT_BAD_VALUE = 2,    /* the model cannot take this row */
    PYFMRT_BAD_FILE = 3,     /* damaged, not a model, or from a later release */
    PYFMRT_CANNOT_READ = 4,  /* the file or the version is not there, or the system refused to read it */
    PYFMRT_NO_MEMORY = 5
};

/* Opens a model file, or the newest sound version in a feed's folder. On failure, *model is NULL. */
int pyfmrt_open(const char *file_or_feed, pyfmrt_model **model, pyfmrt_error *error);

/* Moves to the feed's newest version, or reads the file again if it has changed. On failure, the newest version that
 * could be built serves on. Either way *version is the one that serves, and 0 for a file. `version` may be NULL. */
int pyfmrt_refresh(pyfmrt_model *model, uint64_t *version, pyfmrt_error *error);

/* The number that stands for this name until the model is closed, also if the field arrives in a later version.
 * It is -1, which no call accepts, for a NULL or empty name, without memory, and beyond 65,536 names. */
int32_t pyfmrt_field(pyfmrt_model *model, const char *name);

/* The row's click probability, or its regression value. */
int pyfmrt_score(pyfmrt_model *model, const pyfmrt_value *row, size_t count, double *score, pyfmrt_error *error);

/* Candidate i has the values from starts[i] up to starts[i + 1], so `starts` has count + 1 places. The candidates stay
 * right through every later version of this model. On failure, *candidates is NULL. */
int pyfmrt_prepare(pyfmrt_model *model, const pyfmrt_value *values, const size_t *starts, size_t count,
                   pyfmrt_candidates **candidates, pyfmrt_error *error);

/* Writes a score for each of the `selected` indices, or for every candidate if `select` is NULL. All come from one
 * version. A field that a candidate names hides the context's value for it. */
int pyfmrt_score_candidates(pyfmrt_model *model, const pyfmrt_value *context, size_t count,
                            pyfmrt_candidates *candidates, const size_t *select, size_t selected, double *scores,
                            pyfmrt_error *error);

/* Both take NULL, and may come in either order. No other call may be using what they free. */
void pyfmrt_free_candidates(pyfmrt_candidates *candidates);
void pyfmrt_close(pyfmrt_model *model);

#ifdef __cplusplus
}
#endif
#endif
