// c = a b (+ addend) for CPUs. One work-item computes `block_rows` x TILE_N of c. It packs TILE_K x TILE_N of b to stay
// in the second-level cache and ITEM_M rows of a to stay in the first, and keeps ITEM_M x ITEM_N sums in registers.
//   A_T, B_T  the operand is stored transposed

#define VECTORS (ITEM_N / VW)
// A transposed a is packed several panels at a time, to use the whole of each cache line that is read.
#define PANELS (A_T ? 8 : 1)
#define A_INDEX(row, step) (A_T ? (step) * ITEM_M + (row) : (row) * TILE_K + (step))

// An x86 CPU does not foresee reads that jump from row to row. The address is a hint, and nothing is loaded from it.
#define LINE 16  // floats in a cache line
#ifdef __x86_64__
#define PREFETCH(p) __builtin_prefetch((const void *)(size_t)(p), 0, 2)
#else
#define PREFETCH(p)
#endif

// The first `valid` floats at p, then zeros.
INLINE floatv load_some(__global const float *p, const int valid) {
    if (valid >= VW) return vloadv(0, p);
    Lanes lanes = {(floatv)0.0f};
    for (int i = 0; i < valid; i++) lanes.lane[i] = p[i];
    return lanes.vector;
}

// Dealing a square's elements into evens and odds log2(VW) times transposes it.
INLINE void transpose(floatv *square) {
    UNROLL for (int round = 1; round < VW; round *= 2) {
        floatv dealt[VW];
        UNROLL for (int i = 0; i < VW / 2; i++) {
            dealt[i] = (floatv)(square[2 * i].even, square[2 * i + 1].even);
            dealt[i + VW / 2] = (floatv)(square[2 * i].odd, square[2 * i + 1].odd);
        }
        UNROLL for (int i = 0; i < VW; i++) square[i] = dealt[i];
    }
}

// Into panels of [TILE_K][VECTORS], with zeros in the columns past `cols`.
INLINE void pack_b(__local floatv *packed, __global const float *b, const int ld, const int depth, const int cols) {
    const int vectors = (cols + ITEM_N - 1) / ITEM_N * VECTORS;
#define PACKED(step, v) packed[((v) / VECTORS * TILE_K + (step)) * VECTORS + (v) % VECTORS]
#if B_T
    for (int v = 0; v < vectors; v++)
        for (int step = 0; step < depth; step += VW) {
            __global const float *corner = b + (v * VW * ld + step);
            floatv square[VW];
            if (v * VW + VW <= cols && step + VW <= depth) {
                if (v + 1 < vectors) UNROLL for (int i = 0; i < VW; i++) PREFETCH(corner + (VW + i) * ld);
                UNROLL for (int i = 0; i < VW; i++) square[i] = vloadv(0, corner + i * ld);
                transpose(square);
                UNROLL for (int i = 0; i < VW; i++) PACKED(step + i, v) = square[i];
                continue;
            }
            for (int i = 0; i < min(VW, depth - step); i++) {
                Lanes lanes = {(floatv)0.0f};
                for (int j = 0; j < min(VW, cols - v * VW); j++) lanes.lane[j] = corner[j * ld + i];
                PACKED(step + i, v) = lanes.vector;
            }
        }
#else
    for (int step = 0; step < depth; step++)
        for (int v = 0; v < vectors; v++) {
            PREFETCH(b + (min(step + 4, depth - 1) * ld + v * VW));
            PACKED(step, v) = load_some(b + (step * ld + v * VW), cols - v * VW);
        }
#endif
}

// Into panels of ITEM_M rows. Rows past `rows` repeat the last one; their sums are never stored.
INLINE void pack_a(__local float *packed, __global const float *a, const int ld, const int depth, const int rows) {
#if A_T
    for (int step = 0; step < depth; step++) {
        __global const float *line = a + step * ld;
        __local float *to = packed + A_INDEX(0, step);
        if (rows >= PANELS * ITEM_M) {
            UNROLL for (int panel = 0; panel < PANELS; panel++) {
                UNROLL for (int i = 0; i + 4 <= ITEM_M; i += 4)
                    vstore4(vload4(0, line + panel * ITEM_M + i), 0, to + panel * ITEM_M * TILE_K + i);
                if (ITEM_M % 4)
                    vstore2(vload2(0, line + (panel + 1) * ITEM_M - 2), 0, to + (panel * TILE_K + 1) * ITEM_M - 2);
            }
        } else {
            for (int i = 0; i < (rows + ITEM_M - 1) / ITEM_M * ITEM_M; i++)
                to[i / ITEM_M * ITEM_M * TILE_K + i % ITEM_M] = line[min(i, rows - 1)];
        }
    }
#else
    for (int i = 0; i < ITEM_M; i++)
        for (int step = 0; step < depth; step += VW)
            vstorev(load_some(a + (min(i, rows - 1) * ld + step), depth - step), 0, packed + A_INDEX(i, step));
#endif
}

// One of `shares` parts of what pack_a will read next, so that its wait is spread over the products before it.
INLINE void prefetch_a(__global const float *a, const int ld, const int depth, const int rows, const int share,
                       const int shares) {
#if A_T
    for (int step = share; step < depth; step += shares)
        for (int i = 0; i < min(rows, PANELS * ITEM_M); i += LINE) PREFETCH(a + (step * ld + i));
#else
    for (int step = share * LINE; step < depth; step += shares * LINE)
        for (int i = 0; i < min(rows, ITEM_M); i++) PREFETCH(a + (i * ld + step));
#endif
}

// c = a b (+ start, if `adds`) for one panel of each, of which `rows` x `cols` exist.
INLINE void multiply_panels(__local const float *a, __local const floatv *b, const int depth, const bool adds,
                            __global const float *start, const int start_ld, __global float *c, const int c_ld,
                            const int rows, const int cols) {
    floatv sums[ITEM_M][VECTORS];
    UNROLL for (int i = 0; i < ITEM_M; i++) UNROLL for (int v = 0; v < VECTORS; v++) sums[i][v] = 0.0f;
    _Pragma("unroll 2") for (int step = 0; step < depth; step++)
        UNROLL for (int i = 0; i < ITEM_M; i++) UNROLL for (int v = 0; v < VECTORS; v++)
            sums[i][v] += a[A_INDEX(i, step)] * b[step * VECTORS + v];

    if (rows >= ITEM_M && cols >= ITEM_N) {
        if (adds) UNROLL for (int i = 0; i < ITEM_M; i++) UNROLL for (int v = 0; v < VECTORS; v++)
            sums[i][v] += vloadv(v, start + i * start_ld);
        UNROLL for (int i = 0; i < ITEM_M; i++) UNROLL for (int v = 0; v < VECTORS; v++)
            vstorev(sums[i][v], v, c + i * c_ld);
        return;
    }
    float edge[ITEM_M][ITEM_N];
    UNROLL for (int i = 0; i < ITEM_M; i++) UNROLL for (int v = 0; v < VECTORS; v++) vstorev(sums[i][v], v, edge[i]);
    for (int i = 0; i < min(rows, ITEM_M); i++)
        for (int j = 0; j < min(cols, ITEM_N); j++) c[i * c_ld + j] = edge[i][j] + (adds ? start[i * start_ld + j] : 0.0f);
}

// Part p of the sum covers `part_depth` of k and goes to rows p * m onwards of c.
__kernel GROUP_OF(1) void matmul(const int m, const int n, const int k, const int part_depth, const int block_rows,
                                 IN(a), IN(b), const int adds, IN(addend), OUT(c)) {
    __local floatv b_packed[TILE_K * TILE_N / VW];
    __local float a_packed[PANELS * ITEM_M * TILE_K] __attribute__((aligned(64)));
    const int tiles_n = (n + TILE_N - 1) / TILE_N, tiles_m = (m + block_rows - 1) / block_rows, item = get_global_id(0);
    const int n0 = item % tiles_n * TILE_N, m0 = item / tiles_n % tiles_m * block_rows, part = item / tiles_n / tiles_m;
    const int cols = min(TILE_N, n - n0), across = (cols + ITEM_N - 1) / ITEM_N, m_end = min(m0 + block_rows, m);
    const int k_start = part * part_depth, k_end = min(k_start + part_depth, k);

    for (int k0 = k_start; k0 < k_end; k0 += TILE_K) {
        const int depth = min(TILE_K, k_end - k0);
        const bool first = k0 == k_start;
        pack_b(b_packed, B_T ? PTR(b, n0, k0) : PTR(b, k0, n0), b_ld, depth, cols);
        for (int row = m0; row < m_end; row += ITEM_M) {
            const int panel = (row - m0) / ITEM_M % PANELS, next = row + (PANELS - panel) * ITEM_M;
            if (panel == 0) pack_a(a_packed, A_T ? PTR(a, k0, row) : PTR(a, row, k0), a_ld, depth, m_end - row);
            for (int col = 0; col < cols; col += ITEM_N) {
                __global float *to = PTR(c, part * m + row, n0 + col);
                prefetch_a(A_T ? PTR(a, k0, next) : PTR(a, next, k0), a_ld, depth, m_end - next,
                           panel * across + col / ITEM_N, PANELS * across);
                multiply_panels(a_packed + panel * ITEM_M * TILE_K, b_packed + col / VW * TILE_K, depth, adds || !first,
                                first ? PTR(addend, row, n0 + col) : to, first ? addend_ld : c_ld, to, c_ld,
                                m_end - row, cols - col);
            }
        }
    }
}
