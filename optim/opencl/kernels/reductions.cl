// Sums, by one team per result. With TEAM = 1 and VW = 1 these are the plain kernels.

TEAM_KERNEL void column_sums(const int rows, const int cols, IN(x), const int adds, OUT(sums)) {
    TEAM_SCRATCH;
    const int col = GROUP_INDEX(TEAM) * VW;
    floatv sum = 0.0f;
    if (col < cols) for (int row = MEMBER; row < rows; row += TEAM) sum += VEC(x, row, col);
    sum = team_sum(sum);
    if (col < cols && MEMBER == 0) VEC(sums, 0, col) = adds ? VEC(sums, 0, col) + sum : sum;
}

TEAM_KERNEL void row_squares(const int rows, const int cols, IN(x), OUT(squares)) {
    TEAM_SCRATCH;
    const int row = GROUP_INDEX(TEAM);
    floatv sum = 0.0f;
    if (row < rows) FOR_MY_COLUMNS(col, cols) sum += VEC(x, row, col) * VEC(x, row, col);
    sum = team_sum(sum);
    if (row < rows && MEMBER == 0) AT(squares, 0, row) = lane_sum(sum);
}

// What torch's clip_grad_norm_ multiplies by. A model has many rows, so the sum is compensated.
TEAM_KERNEL void clip_factor(const int count, const float max_norm, IN(squares), OUT(clip)) {
    TEAM_SCRATCH;
    float sum = 0.0f, lost = 0.0f;
    if (GROUP_INDEX(TEAM) == 0)
        for (int i = MEMBER; i < count; i += TEAM) {
            const float term = AT(squares, 0, i) - lost, next = sum + term;
            lost = (next - sum) - term;
            sum = next;
        }
    const float factor = max_norm / (sqrt(lane_max(team_sum((floatv)sum))) + 1e-6f);
    if (get_global_id(0) == 0) AT(clip, 0, 0) = factor > 1.0f || isinf(max_norm) ? 1.0f : factor;  // fmin would hide a NaN
}
