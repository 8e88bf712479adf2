// Causal grouped attention for CPUs, without a score matrix. A work-item owns ROWS queries (or keys) of one head, one
// in each vector lane, and streams the other side COLS at a time. The softmax then needs no work across lanes, and the
// streamed side is read where it lies, one scalar at a time. Arguments are as in attention_tiled.cl.
//   ITEM_ROWS  rows of sums that are kept in registers

#define VECTORS (ROWS / VW)
#define DIM_STEP (HEAD_DIM % ITEM_ROWS == 0 ? ITEM_ROWS : HEAD_DIM % 2 == 0 ? 2 : 1)
#define EACH_VECTOR(u) UNROLL for (int u = 0; u < VECTORS; u++)
#define HEAD(x, token, head) PTR(x, sequence * length + (token), (head) * HEAD_DIM)
#define FIRST_KEY(token) ((token) - AT(positions, 0, sequence * length + (token)))
#define SHAPE const int sequences, const int length, const int heads, const int kv_heads, const float scale

// One value for each row that the work-item owns.
typedef union {
    floatv vector[VECTORS];
    float row[ROWS];
} Column;

typedef union {
    intv vector[VECTORS];
    int row[ROWS];
} Tokens;

// Rows past `valid` repeat the last one, and are never stored.
INLINE void load_rows(Column *own, __global const float *from, const int ld, const int valid, const float factor) {
    for (int i = 0; i < ROWS; i++)
        for (int d = 0; d < HEAD_DIM; d++) own[d].row[i] = from[min(i, valid - 1) * ld + d] * factor;
}

INLINE void store_rows(__global float *to, const int ld, const int valid, const Column *own, const float factor) {
    for (int i = 0; i < min(valid, ROWS); i++)
        for (int d = 0; d < HEAD_DIM; d++) to[i * ld + d] = own[d].row[i] * factor;
}

INLINE void clear(Column *own) {
    for (int d = 0; d < HEAD_DIM; d++) EACH_VECTOR(u) own[d].vector[u] = 0.0f;
}

// dots[j] = own . other[j], for j < count
INLINE void dot_rows(Column *dots, const Column *own, __global const float *other, const int ld, const int count) {
    for (int j0 = 0; j0 < count; j0 += ITEM_ROWS) {
        floatv sums[ITEM_ROWS][VECTORS];
        __global const float *rows[ITEM_ROWS];
        UNROLL for (int j = 0; j < ITEM_ROWS; j++) {
            rows[j] = other + min(j0 + j, count - 1) * ld;
            EACH_VECTOR(u) sums[j][u] = 0.0f;
        }
        _Pragma("unroll 2") for (int d = 0; d < HEAD_DIM; d++)
            UNROLL for (int j = 0; j < ITEM_ROWS; j++) EACH_VECTOR(u) sums[j][u] += rows[j][d] * own[d].vector[u];
        UNROLL for (int j = 0; j < ITEM_ROWS; j++) EACH_VECTOR(u) dots[j0 + j].vector[u] = sums[j][u];
    }
}

// own += weights[j] other[j], for j < count
INLINE void mix_rows(Column *own, const Column *weights, __global const float *other, const int ld, const int count) {
    _Pragma("nounroll") for (int d0 = 0; d0 < HEAD_DIM; d0 += DIM_STEP) {
        floatv sums[DIM_STEP][VECTORS];
        UNROLL for (int d = 0; d < DIM_STEP; d++) EACH_VECTOR(u) sums[d][u] = own[d0 + d].vector[u];
        __global const float *row = other + d0;
        for (int j = 0; j < count; j++, row += ld)
            UNROLL for (int d = 0; d < DIM_STEP; d++) EACH_VECTOR(u) sums[d][u] += row[d] * weights[j].vector[u];
        UNROLL for (int d = 0; d < DIM_STEP; d++) EACH_VECTOR(u) own[d0 + d].vector[u] = sums[d][u];
    }
}

// Consecutive work-items share a head, and so its keys and values in the cache.
#define QUERY_BLOCK                                                                                \
    const int blocks = (length + ROWS - 1) / ROWS, statistics = get_global_id(0) / blocks;         \
    const int q0 = get_global_id(0) % blocks * ROWS, valid = min(ROWS, length - q0);               \
    const int head = statistics % heads, sequence = statistics / heads, kv_head = head / (heads / kv_heads); \
    Tokens query, first_key;                                                                       \
    for (int i = 0; i < ROWS; i++) {                                                               \
        query.row[i] = q0 + min(i, valid - 1);                                                     \
        first_key.row[i] = FIRST_KEY(query.row[i]);                                                \
    }
#define MASKED(score, key, u) ((first_key.vector[u] <= (key)) & (query.vector[u] >= (key)) ? (score) : (floatv)(-INFINITY))

__kernel GROUP_OF(1) void attend(SHAPE, INDICES(positions), IN(q), IN(k), IN(v), OUT(out), OUT(lse)) {
    QUERY_BLOCK
    Column queries[HEAD_DIM], sums[HEAD_DIM], weights[COLS], row_max, row_sum;
    load_rows(queries, HEAD(q, q0, head), q_ld, valid, scale);
    clear(sums);
    EACH_VECTOR(u) {
        row_max.vector[u] = LOWEST;
        row_sum.vector[u] = 0.0f;
    }
    for (int k0 = first_key.row[0]; k0 < q0 + valid; k0 += COLS) {
        const int count = min(COLS, q0 + valid - k0);
        dot_rows(weights, queries, HEAD(k, k0, kv_head), k_ld, count);
        EACH_VECTOR(u) {
            floatv new_max = row_max.vector[u];
            for (int j = 0; j < count; j++) {
                weights[j].vector[u] = MASKED(weights[j].vector[u], k0 + j, u);
                new_max = LARGER(weights[j].vector[u], new_max);
            }
            const floatv alpha = exponential(row_max.vector[u] - new_max);
            floatv new_sum = row_sum.vector[u] * alpha;
            for (int j = 0; j < count; j++) new_sum += weights[j].vector[u] = exponential(weights[j].vector[u] - new_max);
            for (int d = 0; d < HEAD_DIM; d++) sums[d].vector[u] *= alpha;
            row_max.vector[u] = new_max;
            row_sum.vector[u] = new_sum;
        }
        mix_rows(sums, weights, HEAD(v, k0, kv_head), v_ld, count);
    }
    EACH_VECTOR(u) {
        const floatv inverse = 1.0f / row_sum.vector[u];
        for (int d = 0; d < HEAD_DIM; d++) sums[d].vector[u] *= inverse;
        row_max.vector[u] += log(row_sum.vector[u]);
    }
    store_rows(HEAD(out, q0, head), out_ld, valid, sums, 1.0f);
    for (int i = 0; i < valid; i++) AT(lse, statistics, q0 + i) = row_max.row[i];
}

__kernel GROUP_OF(1) void attend_backward_queries(SHAPE, INDICES(positions), IN(q), IN(k), IN(v), IN(out), IN(lse),
                                                  IN(d_out), OUT(delta), OUT(d_q)) {
    QUERY_BLOCK
    Column queries[HEAD_DIM], d_outs[HEAD_DIM], sums[HEAD_DIM], weights[COLS], d_weights[COLS], row_lse, row_delta;
    load_rows(queries, HEAD(q, q0, head), q_ld, valid, scale);
    load_rows(d_outs, HEAD(d_out, q0, head), d_out_ld, valid, 1.0f);
    load_rows(sums, HEAD(out, q0, head), out_ld, valid, 1.0f);
    EACH_VECTOR(u) {
        row_delta.vector[u] = 0.0f;
        for (int d = 0; d < HEAD_DIM; d++) row_delta.vector[u] += sums[d].vector[u] * d_outs[d].vector[u];
    }
    for (int i = 0; i < ROWS; i++) row_lse.row[i] = AT(lse, statistics, query.row[i]);
    for (int i = 0; i < valid; i++) AT(delta, statistics, q0 + i) = row_delta.row[i];
    clear(sums);
    for (int k0 = first_key.row[0]; k0 < q0 + valid; k0 += COLS) {
        const int count = min(COLS, q0 + valid - k0);
        dot_rows(weights, queries, HEAD(k, k0, kv_head), k_ld, count);
        dot_rows(d_weights, d_outs, HEAD(v, k0, kv_head), v_ld, count);
        for (int j = 0; j < count; j++) EACH_VECTOR(u) {
            const floatv weight = exponential(MASKED(weights[j].vector[u] - row_lse.vector[u], k0 + j, u));
            weights[j].vector[u] = weight * (d_weights[j].vector[u] - row_delta.vector[u]);
        }
        mix_rows(sums, weights, HEAD(k, k0, kv_head), k_ld, count);
    }
    store_rows(HEAD(d_q, q0, head), d_q_ld, valid, sums, scale);
}

__kernel GROUP_OF(1) void attend_backward_keys(SHAPE, INDICES(positions), IN(q), IN(k), IN(v), IN(lse), IN(d_out),
                                               IN(delta), OUT(d_k), OUT(d_v)) {
    const int blocks = (length + ROWS - 1) / ROWS, item = get_global_id(0), sharing = heads / kv_heads;
    const int k0 = item % blocks * ROWS, kv_head = item / blocks % kv_heads, sequence = item / blocks / kv_heads;
    const int valid = min(ROWS, length - k0);
    Column keys[HEAD_DIM], values[HEAD_DIM], key_sums[HEAD_DIM], value_sums[HEAD_DIM], weights[COLS], d_weights[COLS];
    Tokens key;
    for (int i = 0; i < ROWS; i++) key.row[i] = k0 + i;
    load_rows(keys, HEAD(k, k0, kv_head), k_ld, valid, scale);
    load_rows(values, HEAD(v, k0, kv_head), v_ld, valid, 1.0f);
    clear(key_sums);
    clear(value_sums);
    for (int head = kv_head * sharing; head < (kv_head + 1) * sharing; head++)
        for (int q0 = k0; q0 < length && FIRST_KEY(q0) < k0 + ROWS; q0 += COLS) {
            const int count = min(COLS, length - q0), statistics = sequence * heads + head;
            dot_rows(weights, keys, HEAD(q, q0, head), q_ld, count);
            dot_rows(d_weights, values, HEAD(d_out, q0, head), d_out_ld, count);
            for (int j = 0; j < count; j++) EACH_VECTOR(u) {
                const intv visible = (key.vector[u] >= FIRST_KEY(q0 + j)) & (key.vector[u] <= q0 + j);
                const floatv score = weights[j].vector[u] - AT(lse, statistics, q0 + j);
                weights[j].vector[u] = exponential(visible ? score : (floatv)(-INFINITY));
                d_weights[j].vector[u] = weights[j].vector[u] * (d_weights[j].vector[u] - AT(delta, statistics, q0 + j));
            }
            mix_rows(value_sums, weights, HEAD(d_out, q0, head), d_out_ld, count);
            mix_rows(key_sums, d_weights, HEAD(q, q0, head), q_ld, count);
        }
    store_rows(HEAD(d_k, k0, kv_head), d_k_ld, valid, key_sums, scale);
    store_rows(HEAD(d_v, k0, kv_head), d_v_ld, valid, value_sums, 1.0f);
}
