/* Scores a row and an auction with the model file or feed that is its argument. It is also valid C++. */
#include <pyfmrt.h>
#include <stdio.h>
#include <string.h>

static pyfmrt_value text(int32_t field, const char *token) {
    pyfmrt_value value = {field, 1, token, strlen(token), 0};
    return value;
}

int main(int argc, char **argv) {
    pyfmrt_model *model;
    pyfmrt_error error;
    if (pyfmrt_open(argc > 1 ? argv[1] : NULL, &model, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    int32_t site = pyfmrt_field(model, "site"), bid = pyfmrt_field(model, "bid"), ad = pyfmrt_field(model, "ad");

    pyfmrt_value row[] = {text(site, "site-0"), {bid, 1, NULL, 0, 0.32}, text(ad, "ad-3")};
    pyfmrt_value ads[] = {text(ad, "ad-3"), text(ad, "ad-6")};
    const size_t starts[] = {0, 1, 2};
    pyfmrt_candidates *candidates = NULL;
    double score, scores[2];
    int code = pyfmrt_score(model, row, 3, &score, &error);
    if (!code) code = pyfmrt_prepare(model, ads, starts, 2, &candidates, &error);
    if (!code) code = pyfmrt_score_candidates(model, row, 2, candidates, NULL, 0, scores, &error);
    if (code)
        fprintf(stderr, "%s\n", error.message);
    else
        printf("%.9f %.9f %.9f\n", score, scores[0], scores[1]);

    pyfmrt_free_candidates(candidates);
    pyfmrt_close(model);
    return code;
}
