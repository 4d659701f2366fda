/* What ctypes cannot test: threads and damaged files under the sanitizers, and allocations that fail. */
#include <math.h>
#include <pthread.h>
#include <pyfmrt.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)))

/* The linker's --wrap sends the library's allocations here. */
static _Thread_local long allocations, refused = -1;
static int refuses(void) { return allocations++ == refused; }
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_realloc(void *, size_t);
void *__real_mmap64(void *, size_t, int, int, int, off_t);
void *__wrap_malloc(size_t size) { return refuses() ? NULL : __real_malloc(size); }
void *__wrap_calloc(size_t count, size_t size) { return refuses() ? NULL : __real_calloc(count, size); }
void *__wrap_realloc(void *old, size_t size) { return refuses() ? NULL : __real_realloc(old, size); }
void *__wrap_mmap64(void *at, size_t size, int access, int flags, int file, off_t start) {
    return refuses() ? MAP_FAILED : __real_mmap64(at, size, access, flags, file, start);
}

enum { FIELDS = 7, THREADS = 4, SAME_FIELDS = 3 /* the last step before the fields change */ };
static const char *const ROW[FIELDS][2] = {{"cookie", "3"}, {"price", "0.5"}, {"visits", "6"}, {"login", "-3"},
                                           {"cents", "2"},  {"late", "x"},    {"ad", "2"}};
static pyfmrt_model *model;
static pyfmrt_candidates *ads;
static pyfmrt_value row[FIELDS];
static char **steps; /* for each version: its file, where that goes in the feed, and the row's score */
static int step_count;
static atomic_int reached, done;
static atomic_long calls;

static int prepare(void) {
    for (int i = 0; i < FIELDS; i++)
        row[i] = (pyfmrt_value){pyfmrt_field(model, ROW[i][0]), 1, ROW[i][1], strlen(ROW[i][1]), 0};
    for (int i = 0; i < FIELDS; i++)
        if (row[i].field < 0) return PYFMRT_NO_MEMORY;
    return pyfmrt_prepare(model, row, (size_t[]){FIELDS - 3, FIELDS, FIELDS}, 2, &ads, NULL);
}

static int auction(double *scores) { return pyfmrt_score_candidates(model, row, FIELDS, ads, NULL, 0, scores, NULL); }

static int is_from(double score, int first, int last) {
    for (int step = first; step <= last && step < step_count; step++)
        if (fabs(score - atof(steps[3 * step + 2])) < 1e-6) return 1;
    return 0;
}

static void publish(int step) { CHECK(link(steps[3 * step], steps[3 * step + 1]) == 0); }

static void *keep_scoring(void *unused) {
    while (!done) {
        double score, scores[2];
        int first = reached;
        CHECK(pyfmrt_score(model, row, FIELDS, &score, NULL) == 0 && auction(scores) == 0);
        CHECK(is_from(score, first, reached + 1) && is_from(scores[0], first, reached + 1));
        CHECK(fabs(scores[0] - scores[1]) < 1e-6 && pyfmrt_field(model, "late") == row[5].field);
        if (++calls % 8 == 0) usleep(50);
    }
    return unused;
}

_Static_assert(PYFMRT_NUMBERED(3) == -5 && PYFMRT_NUMBERED(-2) == -1, "the bindings and the tests write it out");

static void threads(const char *feed) {
    pthread_t scorers[THREADS];
    publish(0);
    CHECK(pyfmrt_open(feed, &model, NULL) == 0 && prepare() == 0);
    for (int i = 0; i < THREADS; i++) CHECK(pthread_create(&scorers[i], NULL, keep_scoring, NULL) == 0);
    for (int step = 1; step < step_count; step++) {
        uint64_t version;
        publish(step);
        CHECK(pyfmrt_refresh(model, &version, NULL) == 0 && version == step + 1u);
        reached = step;
        for (long until = calls + 40; calls < until;) usleep(100);
    }
    done = 1;
    for (int i = 0; i < THREADS; i++) pthread_join(scorers[i], NULL);
}

/* Each allocation of the call fails in its turn, until the call needs no more. */
#define WITH_EACH_REFUSAL(call, afterwards)                              \
    for (long turn = 0, code = 1; code; turn++) {                        \
        allocations = 0, refused = turn, code = (call), refused = -1;    \
        CHECK(code == 0 || code == PYFMRT_NO_MEMORY);                    \
        refusals += code != 0;                                           \
        CHECK(afterwards);                                               \
    }

static void memory(const char *feed) {
    double score, scores[2];
    long refusals = 0;
    publish(0);
    WITH_EACH_REFUSAL(pyfmrt_open(feed, &model, NULL), (model == NULL) == (code != 0));
    WITH_EACH_REFUSAL(prepare(), (ads == NULL) == (code != 0));
    CHECK((allocations = 0, auction(scores) == 0 && allocations == 0));
    for (int step = 1; step < step_count; step++) {
        publish(step);
        WITH_EACH_REFUSAL(pyfmrt_refresh(model, NULL, NULL),
                          (allocations = 0, pyfmrt_score(model, row, FIELDS, &score, NULL) == 0 && allocations == 0 &&
                                                is_from(score, step - (code != 0), step - (code != 0))));
        if (step <= SAME_FIELDS) CHECK((allocations = 0, auction(scores) == 0 && allocations == 0));
        WITH_EACH_REFUSAL(auction(scores), code || is_from(scores[0], step, step));
    }
    printf("%ld\n", refusals);
}

/* Prints each file's code, and the row's score if it has one. */
static void files(char **paths) {
    for (; *paths; paths++) {
        double score = -1, scores[2];
        pyfmrt_error error = {""};
        int code = pyfmrt_open(*paths, &model, &error);
        if (code == 0) {
            if (prepare() == 0 && auction(scores) == 0) CHECK(!isnan(scores[0]) && !isnan(scores[1]));
            if (pyfmrt_score(model, row, FIELDS, &score, NULL) == 0) CHECK(!isnan(score));
            code = pyfmrt_refresh(model, NULL, &error);
        }
        CHECK((code == 0) == (error.message[0] == 0));
        printf("%d %.17g\n", code, score);
        pyfmrt_close(model), pyfmrt_free_candidates(ads);
        model = NULL, ads = NULL;
    }
}

int main(int argc, char **argv) {
    CHECK(argc > 2);
    steps = argv + 3, step_count = (argc - 3) / 3;
    if (strcmp(argv[1], "threads") == 0) threads(argv[2]);
    if (strcmp(argv[1], "memory") == 0) memory(argv[2]);
    if (strcmp(argv[1], "files") == 0) files(argv + 2);
    pyfmrt_free_candidates(ads);
    pyfmrt_close(model);
    return 0;
}
