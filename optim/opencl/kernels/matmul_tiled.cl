// c = a b (+ addend) for GPUs. A work-group computes TILE_M x TILE_N of c, and each work-item keeps ITEM_M x ITEM_N of
// that in registers. Slabs of TILE_K pass through two local buffers in turn: the next one is fetched while this one is
// multiplied, so a slab costs one barrier.
//   A_T, B_T  the operand is stored transposed
//   VW        4 where every row is aligned to a float4, else 1

#define ACROSS (TILE_N / ITEM_N)
#define DOWN (TILE_M / ITEM_M)
#define GROUP (ACROSS * DOWN)
// One float4 of padding spreads a transposing store over the banks.
#define PITCH(tile) ((tile) / 4 + 1)
#define FETCHES(tile) (((tile) * TILE_K / 4 + GROUP - 1) / GROUP)

// Four floats from p, of which `valid` exist. The others are zero.
INLINE float4 load_four(__global const float *restrict p, const int valid) {
#if VW == 4
    return valid > 0 ? *(__global const float4 *)p : (float4)0.0f;
#else
    return (float4)(valid > 0 ? p[0] : 0.0f, valid > 1 ? p[1] : 0.0f, valid > 2 ? p[2] : 0.0f, valid > 3 ? p[3] : 0.0f);
#endif
}

// This work-item's share of a slab that starts at `slab`, with `extent` rows or columns of c and `depth` of k left.
// `whole` promises that the slab lies inside the matrix.
INLINE void fetch(float4 *held, __global const float *restrict slab, const int ld, const int tile, const bool along_k,
                  const int extent, const int depth, const bool whole) {
    const int per_line = (along_k ? TILE_K : tile) / 4;
    UNROLL for (int i = 0; i < FETCHES(tile); i++) {
        const uint index = (uint)get_local_id(0) + i * GROUP;
        const int line = index / per_line, at = index % per_line * 4;
        const int valid = along_k ? (line < extent ? depth - at : 0) : (line < depth ? extent - at : 0);
        if ((i + 1) * GROUP <= tile * TILE_K / 4 || index < tile * TILE_K / 4)
            held[i] = load_four(slab + (line * ld + at), whole ? 4 : valid);
    }
}

// Local slabs are [k][row or column of c], however the operand is stored.
INLINE void stash(__local float4 *slab, const float4 *held, const int tile, const bool along_k) {
    const int per_line = (along_k ? TILE_K : tile) / 4;
    UNROLL for (int i = 0; i < FETCHES(tile); i++) {
        const uint index = (uint)get_local_id(0) + i * GROUP;
        const int line = index / per_line, at = index % per_line;
        if ((i + 1) * GROUP > tile * TILE_K / 4 && index >= tile * TILE_K / 4) continue;
        if (along_k) {
            __local float *column = (__local float *)(slab + at * 4 * PITCH(tile)) + line;
            column[0] = held[i].x;
            column[4 * PITCH(tile)] = held[i].y;
            column[8 * PITCH(tile)] = held[i].z;
            column[12 * PITCH(tile)] = held[i].w;
        } else {
            slab[line * PITCH(tile) + at] = held[i];
        }
    }
}

// Part p of the sum covers `part_depth` of k and goes to rows p * m onwards of c.
__kernel GROUP_OF(GROUP) void matmul(const int m, const int n, const int k, const int part_depth, const int block_rows,
                                     IN(a), IN(b), const int adds, IN(addend), OUT(c)) {
    __local float4 a_slabs[2][TILE_K * PITCH(TILE_M)], b_slabs[2][TILE_K * PITCH(TILE_N)];
    const int tiles_n = (n + TILE_N - 1) / TILE_N, tiles_m = (m + TILE_M - 1) / TILE_M, group = GROUP_INDEX(GROUP);
    const int n0 = group % tiles_n * TILE_N, m0 = group / tiles_n % tiles_m * TILE_M, part = group / tiles_n / tiles_m;
    // 32 neighbours cover 4 x 8 work-items, the shape that reads the fewest distinct words of local memory.
    const uint id = get_local_id(0);
    const int x = id % 8 + id / 32 % (ACROSS / 8) * 8, y = id / 8 % 4 + id / 32 / (ACROSS / 8) * 4;

    const int k0 = part * part_depth;
    const bool inside = m0 + TILE_M <= m && n0 + TILE_N <= n;
    __global const float *a_next = A_T ? PTR(a, k0, m0) : PTR(a, m0, k0);
    __global const float *b_next = B_T ? PTR(b, n0, k0) : PTR(b, k0, n0);
    float4 a_held[FETCHES(TILE_M)], b_held[FETCHES(TILE_N)], sums[ITEM_M][ITEM_N / 4];
    UNROLL for (int i = 0; i < ITEM_M; i++) UNROLL for (int j = 0; j < ITEM_N / 4; j++) sums[i][j] = 0.0f;

    int left = min(part_depth, k - k0);
    fetch(a_held, a_next, a_ld, TILE_M, !A_T, m - m0, left, false);
    fetch(b_held, b_next, b_ld, TILE_N, B_T, n - n0, left, false);
    for (int turn = 0; left > 0; turn ^= 1) {
        stash(a_slabs[turn], a_held, TILE_M, !A_T);
        stash(b_slabs[turn], b_held, TILE_N, B_T);
        barrier(CLK_LOCAL_MEM_FENCE);
        left -= TILE_K;
        a_next += A_T ? TILE_K * a_ld : TILE_K;
        b_next += B_T ? TILE_K : TILE_K * b_ld;
        if (inside && left >= TILE_K) {
            fetch(a_held, a_next, a_ld, TILE_M, !A_T, 0, 0, true);
            fetch(b_held, b_next, b_ld, TILE_N, B_T, 0, 0, true);
        } else if (left > 0) {
            fetch(a_held, a_next, a_ld, TILE_M, !A_T, m - m0, left, false);
            fetch(b_held, b_next, b_ld, TILE_N, B_T, n - n0, left, false);
        }
        UNROLL for (int step = 0; step < TILE_K; step++) {
            float4 across[ITEM_N / 4];
            UNROLL for (int j = 0; j < ITEM_N / 4; j++) across[j] = b_slabs[turn][step * PITCH(TILE_N) + j * ACROSS + x];
            UNROLL for (int i = 0; i < ITEM_M / 4; i++) {
                const float4 down = a_slabs[turn][step * PITCH(TILE_M) + i * DOWN + y];
                UNROLL for (int j = 0; j < ITEM_N / 4; j++) {
                    sums[4 * i][j] += down.x * across[j];
                    sums[4 * i + 1][j] += down.y * across[j];
                    sums[4 * i + 2][j] += down.z * across[j];
                    sums[4 * i + 3][j] += down.w * across[j];
                }
            }
        }
    }

    UNROLL for (int i = 0; i < ITEM_M; i++) UNROLL for (int j = 0; j < ITEM_N / 4; j++) {
        const int row = m0 + (i / 4 * DOWN + y) * 4 + i % 4, col = n0 + (j * ACROSS + x) * 4;
        if (row >= m || col >= n) continue;
        float4 sum = sums[i][j];
        if (adds) sum += load_four(PTR(addend, row, col), n - col);
        __global float *to = PTR(c, part * m + row, col);
#if VW == 4
        *(__global float4 *)to = sum;
#else
        to[0] = sum.x;
        if (col + 1 < n) to[1] = sum.y;
        if (col + 2 < n) to[2] = sum.z;
        if (col + 3 < n) to[3] = sum.w;
#endif
    }
}
