// Norms and the loss, each as one pass of a team over a row that stays in the cache. The grid holds whole teams only.

#define SEGMENT_VEC(x, index, col) (*(__global floatv *)SEGMENT(x, index, col))

TEAM_KERNEL void norm(const int per_row, const int width, const float eps, IN(x), IN(weight), OUT(y), OUT(rstd)) {
    TEAM_SCRATCH;
    const int index = GROUP_INDEX(TEAM);
    floatv squares = 0.0f;
    FOR_MY_COLUMNS(col, width) squares += SEGMENT_VEC(x, index, col) * SEGMENT_VEC(x, index, col);
    const float row_rstd = rsqrt(lane_sum(team_sum(squares)) / width + eps);
    FOR_MY_COLUMNS(col, width) SEGMENT_VEC(y, index, col) = SEGMENT_VEC(x, index, col) * row_rstd * VEC(weight, 0, col);
    if (MEMBER == 0) AT(rstd, 0, index) = row_rstd;
}

// A team takes `run` segments and leaves their share of the weight's gradient in a row of `d_weights`. With `adds`,
// d_x already holds the gradient of the residual stream. Otherwise it may be d_y itself.
TEAM_KERNEL void norm_backward(const int count, const int run, const int per_row, const int width, IN(x), IN(weight),
                               IN(rstd), IN(d_y), const int adds, OUT(d_x), OUT(d_weights)) {
    TEAM_SCRATCH;
    const int team = GROUP_INDEX(TEAM);
    FOR_MY_COLUMNS(col, width) VEC(d_weights, team, col) = 0.0f;
    for (int index = team * run; index < min(team * run + run, count); index++) {
        const float row_rstd = AT(rstd, 0, index);
        floatv along = 0.0f;
        FOR_MY_COLUMNS(col, width) along += SEGMENT_VEC(d_y, index, col) * VEC(weight, 0, col) * SEGMENT_VEC(x, index, col);
        const float pull = lane_sum(team_sum(along)) * row_rstd * row_rstd / width;
        FOR_MY_COLUMNS(col, width) {
            const floatv d = SEGMENT_VEC(d_y, index, col) * row_rstd, input = SEGMENT_VEC(x, index, col);
            const floatv through = d * VEC(weight, 0, col) - input * (pull * row_rstd);
            VEC(d_weights, team, col) += d * input;
            SEGMENT_VEC(d_x, index, col) = adds ? SEGMENT_VEC(d_x, index, col) + through : through;
        }
    }
}

// Gives each row's loss, and overwrites its logits with their gradient. Both are scaled by `scale`, one over the
// number of targets. A negative target is ignored. Rows are aligned to a vector, but `vocab` may be any size.
TEAM_KERNEL void cross_entropy(const int vocab, INDICES(targets), IN(scale), OUT(logits), OUT(losses)) {
    TEAM_SCRATCH;
    const int row = GROUP_INDEX(TEAM), target = AT(targets, 0, row), tail = MEMBER == 0 ? vocab / VW * VW : vocab;
    const bool mine = target >= 0 && (target >= vocab / VW * VW ? 0 : target / VW % TEAM) == MEMBER;
    const float target_logit = mine ? AT(logits, row, target) : 0.0f, weight = target < 0 ? 0.0f : AT(scale, 0, 0);

    floatv maxima = LOWEST, sums = 0.0f;
    float tail_sum = 0.0f;
#if SIMD
    // The row is in the cache and exp is the cost: find the maximum first, and keep each exponential.
    FOR_MY_COLUMNS(col, vocab) maxima = LARGER(VEC(logits, row, col), maxima);
    for (int col = tail; col < vocab; col++) maxima = fmax(maxima, AT(logits, row, col));
    const float row_max = lane_max(team_max(maxima));
    FOR_MY_COLUMNS(col, vocab) sums += VEC(logits, row, col) = exponential(VEC(logits, row, col) - row_max);
#define EXPONENTIAL(col) VEC(logits, row, col)
#else
    // Memory is the cost: one read gives the maximum and the sum together.
    _Pragma("unroll 4") FOR_MY_COLUMNS(col, vocab) {
        const floatv logit = VEC(logits, row, col), scaled = exp(-fabs(logit - maxima));
        sums = logit > maxima ? sums * scaled + 1.0f : sums + scaled;
        maxima = LARGER(logit, maxima);
    }
    float my_max = lane_max(maxima);
    for (int col = tail; col < vocab; col++) my_max = fmax(my_max, AT(logits, row, col));
    const float row_max = lane_max(team_max((floatv)my_max));
    sums *= exp(maxima - row_max);
#define EXPONENTIAL(col) exp(VEC(logits, row, col) - row_max)
#endif
    for (int col = tail; col < vocab; col++) tail_sum += exp(AT(logits, row, col) - row_max);
    const float row_sum = lane_sum(team_sum(sums + tail_sum / VW)), factor = weight / row_sum;

    _Pragma("unroll 4") FOR_MY_COLUMNS(col, vocab) VEC(logits, row, col) = EXPONENTIAL(col) * factor;
    for (int col = tail; col < vocab; col++) AT(logits, row, col) = exp(AT(logits, row, col) - row_max) * factor;
    if (mine) {
        AT(logits, row, target) = exp(target_logit - row_max) * factor - weight;
        AT(losses, 0, row) = (row_max - target_logit + log(row_sum)) * weight;
    }
    if (target < 0 && MEMBER == 0) AT(losses, 0, row) = 0.0f;
}
