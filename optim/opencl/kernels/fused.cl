// Norms and the loss, each as one pass of a team over a row that stays in the cache. The grid holds whole teams only.

#define SEGMENT_VEC(x, index, col) (*(__global floatv *)SEGMENT(x, index, col))

TEAM_KERNEL void norm(const int per_row, const int width, const float eps, IN(x), IN(weight), OUT(y), OUT(scales)) {
    TEAM_SCRATCH;
    const int index = GROUP_INDEX(TEAM);
    floatv squares = 0.0f;
    FOR_MY_COLUMNS(col, width) squares += SEGMENT_VEC(x, index, col) * SEGMENT_VEC(x, index, col);
    const float scale = rsqrt(lane_sum(team_sum(squares)) / width + eps);
    FOR_MY_COLUMNS(col, width) SEGMENT_VEC(y, index, col) = SEGMENT_VEC(x, index, col) * scale * VEC(weight, 0, col);
    if (MEMBER == 0) AT(scales, 0, index) = scale;
}

// A team takes `run` segments and leaves their share of the weight's gradient in a row of `d_weights`. With `adds`,
// d_x already holds the gradient of the residual stream. Otherwise it may be d_y itself.
TEAM_KERNEL void norm_backward(const int count, const int run, const int per_row, const int width, IN(x), IN(weight),
                               IN(scales), IN(d_y), const int adds, OUT(d_x), OUT(d_weights)) {
    TEAM_SCRATCH;
    const int team = GROUP_INDEX(TEAM);
    FOR_MY_COLUMNS(col, width) VEC(d_weights, team, col) = 0.0f;
    for (int index = team * run; index < min(team * run + run, count); index++) {
        const float scale = AT(scales, 0, index);
        floatv along = 0.0f;
        FOR_MY_COLUMNS(col, width) along += SEGMENT_VEC(d_y, index, col) * VEC(weight, 0, col) * SEGMENT_VEC(x, index, col);
        const float pull = lane_sum(team_sum(along)) * scale * scale / width;
        FOR_MY_COLUMNS(col, width) {
            const floatv d = SEGMENT_VEC(d_y, index, col) * scale, input = SEGMENT_VEC(x, index, col);
            const floatv through = d * VEC(weight, 0, col) - input * (pull * scale);
            VEC(d_weights, team, col) += d * input;
            SEGMENT_VEC(d_x, index, col) = adds ? SEGMENT_VEC(d_x, index, col) + through : through;
        }
    }
}

// Gives each row's loss, and overwrites its logits with their gradient. Both are scaled by `share`, one over the
// number of targets. A negative target is ignored. Rows are aligned to a vector, but `vocab` may be any size.
TEAM_KERNEL void cross_entropy(const int vocab, INDICES(targets), IN(share), OUT(logits), OUT(losses)) {
    TEAM_SCRATCH;
    const int row = GROUP_INDEX(TEAM), target = AT(targets, 0, row), tail = MEMBER == 0 ? vocab / VW * VW : vocab;
    const bool mine = target >= 0 && (target >= vocab / VW * VW ? 0 : target / VW % TEAM) == MEMBER;
    const float wanted = mine ? AT(logits, row, target) : 0.0f, weight = target < 0 ? 0.0f : AT(share, 0, 0);

    floatv tops = LOWEST, totals = 0.0f;
    float tail_total = 0.0f;
#if SIMD
    // The row is in the cache and exp is the cost: find the maximum first, and keep each exponential.
    FOR_MY_COLUMNS(col, vocab) tops = LARGER(VEC(logits, row, col), tops);
    for (int col = tail; col < vocab; col++) tops = fmax(tops, AT(logits, row, col));
    const float top = lane_max(team_max(tops));
    FOR_MY_COLUMNS(col, vocab) totals += VEC(logits, row, col) = exponential(VEC(logits, row, col) - top);
#define EXPONENTIAL(col) VEC(logits, row, col)
#else
    // Memory is the cost: one read gives the maximum and the sum together.
    _Pragma("unroll 4") FOR_MY_COLUMNS(col, vocab) {
        const floatv logit = VEC(logits, row, col), scaled = exp(-fabs(logit - tops));
        totals = logit > tops ? totals * scaled + 1.0f : totals + scaled;
        tops = LARGER(logit, tops);
    }
    float my_top = lane_max(tops);
    for (int col = tail; col < vocab; col++) my_top = fmax(my_top, AT(logits, row, col));
    const float top = lane_max(team_max((floatv)my_top));
    totals *= exp(tops - top);
#define EXPONENTIAL(col) exp(VEC(logits, row, col) - top)
#endif
    for (int col = tail; col < vocab; col++) tail_total += exp(AT(logits, row, col) - top);
    const float total = lane_sum(team_sum(totals + tail_total / VW)), factor = weight / total;

    _Pragma("unroll 4") FOR_MY_COLUMNS(col, vocab) VEC(logits, row, col) = EXPONENTIAL(col) * factor;
    for (int col = tail; col < vocab; col++) AT(logits, row, col) = exp(AT(logits, row, col) - top) * factor;
    if (mine) {
        AT(logits, row, target) = exp(wanted - top) * factor - weight;
        AT(losses, 0, row) = (top - wanted + log(total)) * weight;
    }
    if (target < 0 && MEMBER == 0) AT(losses, 0, row) = 0.0f;
}
