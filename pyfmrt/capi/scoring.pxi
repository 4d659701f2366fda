# One row's score.

cdef inline double share_of(const Version* version, int role) noexcept nogil:
    return version.share if role == 0 else 1 - version.share


cdef inline Encoder encoder_in(Model* model, const Version* version, uint32_t slot, Fault* fault) noexcept nogil:
    return Encoder(
        model=model, version=version, space=&version.spaces.of_slot[slot], fault=fault, size=0, is_numbered=False
    )


cdef int _score_encoded(const Encoder* encoder, double* score) noexcept nogil:
    cdef const Version* version = encoder.version
    cdef const ModelView* view = &version.scorers[0].view
    cdef RowBuffers* work = &encoder.space.work
    cdef int64_t refused = make_room(work, &view.shape, encoder.size)
    cdef double raw = 0
    cdef int role
    if refused:
        return out_of_memory(encoder.fault, refused)
    for role in range(version.count):
        view = &version.scorers[role].view
        if share_of(version, role) > 0:
            raw += share_of(version, role) * raw_score(view, sums_of(view, encoder.space.entries, encoder.size, work))
    score[0] = output(view.rules, raw, False)
    return 0


cdef public int score_row "pyfmrt_score"(
    pyfmrt_model* opened, const pyfmrt_value* row, size_t count, double* score, pyfmrt_error* error
) noexcept nogil:
    cdef Model* model = <Model*>opened
    cdef uint32_t slot
    cdef Fault fault
    fault.code = 0
    if model == NULL or score == NULL or row == NULL and count:
        fail(&fault, PYFMRT_BAD_ARGUMENT, "pyfmrt_score needs a model, a row, and a place for the score")
        return report(&fault, error)
    cdef Version* version = enter(model, &slot)
    cdef Encoder encoder = encoder_in(model, version, slot, &fault)
    if not encode(&encoder, row, count, WHOLE_ROW):
        _score_encoded(&encoder, score)
    leave(model, slot)
    return report(&fault, error)
