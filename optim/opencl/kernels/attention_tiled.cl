// Causal grouped attention for GPUs, without a score matrix. A work-group owns ROWS queries (or keys) of one head and
// streams the other side through local memory, COLS at a time. Its work-items form DOWN x 8; each holds ITEM_ROWS rows.
//   HEAD_DIM  any size; tiles are padded with zeros
//   VW        4 where heads are aligned to a float4, else 1
// Matrices have a row per token and heads side by side. `lse` and `delta` have a row per sequence and head. A query at
// t sees the keys from t - positions[t] to t.

#define ACROSS 8
#define DOWN (ROWS / ITEM_ROWS)
#define GROUP (ACROSS * DOWN)
#define ITEM_COLS (COLS / ACROSS)
#define QUADS ((HEAD_DIM + 3) / 4)
#define ITEM_QUADS ((QUADS + ACROSS - 1) / ACROSS)
// Odd pitches, in float4, put eight neighbouring rows in different banks.
#define PITCH (ITEM_QUADS * ACROSS + 1)
#define WEIGHT_PITCH (COLS / 4 + 1)

#define X ((int)((uint)get_local_id(0) % ACROSS))
#define Y ((int)((uint)get_local_id(0) / ACROSS))
#define ROW(i) (Y + (i) * DOWN)
#define COL(j) (X + (j) * ACROSS)
#define EACH_ROW(i) UNROLL for (int i = 0; i < ITEM_ROWS; i++)
#define EACH_COL(j) UNROLL for (int j = 0; j < ITEM_COLS; j++)
#define EACH_QUAD(d) UNROLL for (int d = 0; d < ITEM_QUADS; d++)
#define WEIGHT(i, j) ((__local float *)weights)[ROW(i) * WEIGHT_PITCH * 4 + COL(j)]
#define HEAD(x, token, head) PTR(x, sequence * length + (token), (head) * HEAD_DIM)
#define FIRST_KEY(token) ((token) - AT(positions, 0, sequence * length + (token)))
#define SYNC barrier(CLK_LOCAL_MEM_FENCE)

INLINE float4 load_quad(__global const float *head, const int quad) {
    if (quad >= QUADS) return 0.0f;
#if VW == 4
    return ((__global const float4 *)head)[quad];
#else
    const int d = quad * 4;
    return (float4)(head[d], d + 1 < HEAD_DIM ? head[d + 1] : 0.0f, d + 2 < HEAD_DIM ? head[d + 2] : 0.0f,
                    d + 3 < HEAD_DIM ? head[d + 3] : 0.0f);
#endif
}

INLINE void store_quad(__global float *head, const int quad, const float4 value) {
    if (quad >= QUADS) return;
#if VW == 4
    ((__global float4 *)head)[quad] = value;
#else
    const int d = quad * 4;
    head[d] = value.x;
    if (d + 1 < HEAD_DIM) head[d + 1] = value.y;
    if (d + 2 < HEAD_DIM) head[d + 2] = value.z;
    if (d + 3 < HEAD_DIM) head[d + 3] = value.w;
#endif
}

// `rows` rows from `from`, of which `valid` exist. The others repeat the last, and are masked by the caller.
INLINE void load_tile(__local float4 *tile, const int rows, __global const float *from, const int ld, const int valid) {
    UNROLL for (int i = 0; i < (rows + DOWN - 1) / DOWN; i++) EACH_QUAD(d)
        if (rows % DOWN == 0 || ROW(i) < rows)
            tile[ROW(i) * PITCH + COL(d)] = load_quad(from + min(ROW(i), valid - 1) * ld, COL(d));
}

// dots[i][j] = own[ROW(i)] . other[COL(j)]
INLINE void dot_tiles(float dots[ITEM_ROWS][ITEM_COLS], __local const float4 *own, __local const float4 *other) {
    EACH_ROW(i) EACH_COL(j) dots[i][j] = 0.0f;
    _Pragma("unroll 2") for (int d = 0; d < QUADS; d++) {
        float4 mine[ITEM_ROWS];
        EACH_ROW(i) mine[i] = own[ROW(i) * PITCH + d];
        EACH_COL(j) {
            const float4 theirs = other[COL(j) * PITCH + d];
            EACH_ROW(i) {
                dots[i][j] += mine[i].x * theirs.x;
                dots[i][j] += mine[i].y * theirs.y;
                dots[i][j] += mine[i].z * theirs.z;
                dots[i][j] += mine[i].w * theirs.w;
            }
        }
    }
}

// sums[i] += weights[ROW(i)] other
INLINE void mix_tile(float4 sums[ITEM_ROWS][ITEM_QUADS], __local const float4 *weights, __local const float4 *other) {
    _Pragma("unroll 2") for (int j = 0; j < COLS; j += 4) {
        float4 weight[ITEM_ROWS];
        EACH_ROW(i) weight[i] = weights[ROW(i) * WEIGHT_PITCH + j / 4];
        EACH_QUAD(d) {
            __local const float4 *column = other + j * PITCH + COL(d);
            const float4 first = column[0], second = column[PITCH], third = column[2 * PITCH], fourth = column[3 * PITCH];
            EACH_ROW(i) {
                sums[i][d] += weight[i].x * first;
                sums[i][d] += weight[i].y * second;
                sums[i][d] += weight[i].z * third;
                sums[i][d] += weight[i].w * fourth;
            }
        }
    }
}

// Each of the eight work-items of a row offers a value, and gets all eight.
INLINE void share(float8 all[ITEM_ROWS], const float mine[ITEM_ROWS], __local float4 *board) {
    EACH_ROW(i) ((__local float *)board)[ROW(i) * ACROSS + X] = mine[i];
    SYNC;
    EACH_ROW(i) all[i] = (float8)(board[ROW(i) * 2], board[ROW(i) * 2 + 1]);
}

INLINE float sum_of(const float8 x) { return dot(x.lo + x.hi, (float4)1.0f); }

INLINE float max_of(const float8 x) {
    const float4 m = fmax(x.lo, x.hi);
    return fmax(fmax(m.x, m.y), fmax(m.z, m.w));
}

// Late queries see the most keys, so their groups start first.
#define QUERY_BLOCK                                                                                    \
    const int group = GROUP_INDEX(GROUP), head = group % heads, sequence = group / heads % sequences;  \
    const int q0 = ((length - 1) / ROWS - group / heads / sequences) * ROWS, q_end = min(q0 + ROWS, length); \
    const int kv_head = head / (heads / kv_heads), statistics = sequence * heads + head;               \
    int query[ITEM_ROWS], first_key[ITEM_ROWS];                                                        \
    EACH_ROW(i) {                                                                                      \
        query[i] = min(q0 + ROW(i), length - 1);                                                       \
        first_key[i] = FIRST_KEY(query[i]);                                                            \
    }
#define VISIBLE(i, j) (k0 + COL(j) >= first_key[i] && k0 + COL(j) <= query[i])
#define SHAPE const int sequences, const int length, const int heads, const int kv_heads, const float scale

__kernel GROUP_OF(GROUP) void attend(SHAPE, INDICES(positions), IN(q), IN(k), IN(v), OUT(out), OUT(lse)) {
    __local float4 queries[ROWS * PITCH], keys[COLS * PITCH], values[COLS * PITCH];
    __local float4 weights[ROWS * WEIGHT_PITCH], board[ROWS * 2];
    QUERY_BLOCK
    float row_max[ITEM_ROWS], row_sum[ITEM_ROWS];  // `row_sum` covers this work-item's columns only, until the end
    float4 sums[ITEM_ROWS][ITEM_QUADS];
    float8 all[ITEM_ROWS];
    EACH_ROW(i) {
        row_max[i] = LOWEST;
        row_sum[i] = 0.0f;
        EACH_QUAD(d) sums[i][d] = 0.0f;
    }
    load_tile(queries, ROWS, HEAD(q, q0, head), q_ld, length - q0);
    for (int k0 = FIRST_KEY(q0); k0 < q_end; k0 += COLS) {
        load_tile(keys, COLS, HEAD(k, k0, kv_head), k_ld, length - k0);
        load_tile(values, COLS, HEAD(v, k0, kv_head), v_ld, length - k0);
        SYNC;
        float scores[ITEM_ROWS][ITEM_COLS], my_max[ITEM_ROWS];
        dot_tiles(scores, queries, keys);
        EACH_ROW(i) {
            my_max[i] = row_max[i];
            EACH_COL(j) {
                scores[i][j] = VISIBLE(i, j) ? scores[i][j] * scale : -INFINITY;
                my_max[i] = fmax(my_max[i], scores[i][j]);
            }
        }
        share(all, my_max, board);
        EACH_ROW(i) {
            const float new_max = max_of(all[i]), alpha = exp(row_max[i] - new_max);
            row_max[i] = new_max;
            row_sum[i] *= alpha;
            EACH_QUAD(d) sums[i][d] *= alpha;
            EACH_COL(j) {
                const float weight = exp(scores[i][j] - new_max);
                row_sum[i] += weight;
                WEIGHT(i, j) = weight;
            }
        }
        SYNC;
        mix_tile(sums, weights, values);
        SYNC;
    }
    share(all, row_sum, board);
    EACH_ROW(i) if (q0 + ROW(i) < length) {
        const float whole = sum_of(all[i]);
        EACH_QUAD(d) store_quad(HEAD(out, query[i], head), COL(d), sums[i][d] / whole);
        if (X == 0) AT(lse, statistics, query[i]) = row_max[i] + log(whole);
    }
}

// Also leaves delta = out . d_out for `attend_backward_keys`.
__kernel GROUP_OF(GROUP) void attend_backward_queries(SHAPE, INDICES(positions), IN(q), IN(k), IN(v), IN(out), IN(lse),
                                                      IN(d_out), OUT(delta), OUT(d_q)) {
    __local float4 queries[ROWS * PITCH], d_outs[ROWS * PITCH], keys[COLS * PITCH], values[COLS * PITCH];
    __local float4 weights[ROWS * WEIGHT_PITCH], board[ROWS * 2];
    QUERY_BLOCK
    float row_lse[ITEM_ROWS], row_delta[ITEM_ROWS];
    float4 sums[ITEM_ROWS][ITEM_QUADS];
    float8 all[ITEM_ROWS];
    load_tile(queries, ROWS, HEAD(q, q0, head), q_ld, length - q0);
    load_tile(d_outs, ROWS, HEAD(d_out, q0, head), d_out_ld, length - q0);
    EACH_ROW(i) {
        row_lse[i] = AT(lse, statistics, query[i]);
        row_delta[i] = 0.0f;
        EACH_QUAD(d) {
            row_delta[i] += dot(d_outs[ROW(i) * PITCH + COL(d)], load_quad(HEAD(out, query[i], head), COL(d)));
            sums[i][d] = 0.0f;
        }
    }
    share(all, row_delta, board);
    EACH_ROW(i) row_delta[i] = sum_of(all[i]);
    for (int k0 = FIRST_KEY(q0); k0 < q_end; k0 += COLS) {
        load_tile(keys, COLS, HEAD(k, k0, kv_head), k_ld, length - k0);
        load_tile(values, COLS, HEAD(v, k0, kv_head), v_ld, length - k0);
        SYNC;
        float scores[ITEM_ROWS][ITEM_COLS], d_weights[ITEM_ROWS][ITEM_COLS];
        dot_tiles(scores, queries, keys);
        dot_tiles(d_weights, d_outs, values);
        EACH_ROW(i) EACH_COL(j)
            WEIGHT(i, j) = exp(VISIBLE(i, j) ? scores[i][j] * scale - row_lse[i] : -INFINITY) * (d_weights[i][j] - row_delta[i]);
        SYNC;
        mix_tile(sums, weights, keys);
        SYNC;
    }
    EACH_ROW(i) if (q0 + ROW(i) < length) {
        EACH_QUAD(d) store_quad(HEAD(d_q, query[i], head), COL(d), sums[i][d] * scale);
        if (X == 0) AT(delta, statistics, query[i]) = row_delta[i];
    }
}

// A group owns keys and visits every query head that shares them, so no two groups add to the same gradient.
__kernel GROUP_OF(GROUP) void attend_backward_keys(SHAPE, INDICES(positions), IN(q), IN(k), IN(v), IN(lse), IN(d_out),
                                                   IN(delta), OUT(d_k), OUT(d_v)) {
    __local float4 keys[ROWS * PITCH], values[ROWS * PITCH], queries[COLS * PITCH], d_outs[COLS * PITCH];
    __local float4 weights[ROWS * WEIGHT_PITCH];
    __local float query_lse[COLS], query_delta[COLS];
    __local int query_first_key[COLS];
    const int group = GROUP_INDEX(GROUP), kv_head = group % kv_heads, sequence = group / kv_heads % sequences;
    const int k0 = group / kv_heads / sequences * ROWS, sharing = heads / kv_heads;
    float4 key_sums[ITEM_ROWS][ITEM_QUADS], value_sums[ITEM_ROWS][ITEM_QUADS];
    EACH_ROW(i) EACH_QUAD(d) key_sums[i][d] = value_sums[i][d] = 0.0f;
    load_tile(keys, ROWS, HEAD(k, k0, kv_head), k_ld, length - k0);
    load_tile(values, ROWS, HEAD(v, k0, kv_head), v_ld, length - k0);
    int tiles = 1;  // of queries, up to the first that starts in a later document
    while (k0 + tiles * COLS < length && FIRST_KEY(k0 + tiles * COLS) < k0 + ROWS) tiles++;

    for (int visit = 0; visit < sharing * tiles; visit++) {
        const int head = kv_head * sharing + visit / tiles, q0 = k0 + visit % tiles * COLS;
        load_tile(queries, COLS, HEAD(q, q0, head), q_ld, length - q0);
        load_tile(d_outs, COLS, HEAD(d_out, q0, head), d_out_ld, length - q0);
        UNROLL for (int i = 0; i < (COLS + GROUP - 1) / GROUP; i++) {
            const int col = get_local_id(0) + i * GROUP, token = min(q0 + col, length - 1);
            if (col >= COLS) continue;
            query_lse[col] = AT(lse, sequence * heads + head, token);
            query_delta[col] = AT(delta, sequence * heads + head, token);
            query_first_key[col] = q0 + col < length ? FIRST_KEY(token) : INT_MAX;
        }
        SYNC;
        float held[ITEM_ROWS][ITEM_COLS], d_weights[ITEM_ROWS][ITEM_COLS];
        dot_tiles(held, keys, queries);
        EACH_COL(j) EACH_ROW(i) {
            const bool visible = k0 + ROW(i) >= query_first_key[COL(j)] && k0 + ROW(i) <= q0 + COL(j);
            WEIGHT(i, j) = held[i][j] = exp(visible ? held[i][j] * scale - query_lse[COL(j)] : -INFINITY);
        }
        dot_tiles(d_weights, values, d_outs);
        EACH_COL(j) EACH_ROW(i) held[i][j] *= d_weights[i][j] - query_delta[COL(j)];
        SYNC;
        mix_tile(value_sums, weights, d_outs);
        SYNC;
        EACH_ROW(i) EACH_COL(j) WEIGHT(i, j) = held[i][j];
        SYNC;
        mix_tile(key_sums, weights, queries);
        SYNC;
    }
    EACH_ROW(i) if (k0 + ROW(i) < length) EACH_QUAD(d) {
        store_quad(HEAD(d_k, k0 + ROW(i), kv_head), COL(d), key_sums[i][d] * scale);
        store_quad(HEAD(d_v, k0 + ROW(i), kv_head), COL(d), value_sums[i][d]);
    }
}
