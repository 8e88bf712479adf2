// Put before every other source. Build options:
//   VW    floats in a `floatv`: 1, 2, 4, 8 or 16
//   TEAM  work-items that share one row, a power of two. Above 1, a team is a whole work-group.
//   SIMD  1 where a vector is a CPU register

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define UNROLL _Pragma("unroll")
#define INLINE static inline __attribute__((always_inline))
#define GROUP_OF(size) __attribute__((reqd_work_group_size(size, 1, 1)))

// A long launch is cut into slices by a global offset, which get_group_id would not see.
#define GROUP_INDEX(size) ((int)(get_global_id(0) / (size)))

// A matrix argument is a buffer, the index of its first element, and the distance between its rows.
#define IN(x) __global const float *x, const int x##_at, const int x##_ld
#define OUT(x) __global float *x, const int x##_at, const int x##_ld
#define INDICES(x) __global const int *x, const int x##_at, const int x##_ld
#define PTR(x, row, col) (x + (x##_at + (row) * x##_ld + (col)))
#define AT(x, row, col) (*PTR(x, row, col))
// The host picks a VW that divides every offset and stride, so that this access is aligned.
#define VEC(x, row, col) (*(__global floatv *)PTR(x, row, col))

#if VW == 1
typedef float floatv;
typedef int intv;
#define as_floatv as_float
#define as_intv as_int
#else
typedef JOIN(float, VW) floatv;
typedef JOIN(int, VW) intv;
#define as_floatv JOIN(as_float, VW)
#define as_intv JOIN(as_int, VW)
#define vloadv JOIN(vload, VW)
#define vstorev JOIN(vstore, VW)
#endif

typedef union {
    floatv vector;
    float lane[VW];
} Lanes;

// The running maximum of a softmax starts here. Were it -INFINITY, a fully masked tile would give inf - inf.
#define LOWEST (-1e30f)

// Unlike fmax, this is one instruction on every device.
#define LARGER(a, b) ((a) > (b) ? (a) : (b))

INLINE float lane_sum(const floatv x) {
    const Lanes lanes = {x};
    float sum = lanes.lane[0];
    UNROLL for (int i = 1; i < VW; i++) sum += lanes.lane[i];
    return sum;
}

INLINE float lane_max(const floatv x) {
    const Lanes lanes = {x};
    float top = lanes.lane[0];
    UNROLL for (int i = 1; i < VW; i++) top = LARGER(lanes.lane[i], top);
    return top;
}

// exp(x) for x <= 88.
INLINE floatv exponential(const floatv x) {
#if SIMD
    // A CPU driver's exp is a library call, which spills every vector register. Here x = n ln 2 + r, and exp(r) is its
    // Taylor series: with |r| <= 0.35 the first term left out is under 1e-8. Results too small to be normal become 0.
    const floatv shifted = x * M_LOG2E_F + 12582912.0f;  // adding 1.5 * 2^23 leaves n in the low bits
    const floatv n = shifted - 12582912.0f;
    const floatv r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts; n times the first is exact
    floatv series = r * (1.0f / 5040) + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    return x < -87.0f ? (floatv)0.0f : series * as_floatv((as_intv(shifted) + 127) << 23);
#else
    return exp(x);
#endif
}

// Reductions over a team, lane by lane. Every member must call them, and every member gets the result.
#if TEAM == 1
#define TEAM_KERNEL __kernel
#define TEAM_SCRATCH
#define team_sum(x) (x)
#define team_max(x) (x)
#else
#define TEAM_KERNEL __kernel GROUP_OF(TEAM)
#define TEAM_SCRATCH __local floatv team_scratch[TEAM]
#define team_sum(x) team_reduce(x, team_scratch, false)
#define team_max(x) team_reduce(x, team_scratch, true)

INLINE floatv team_reduce(floatv x, __local floatv *scratch, const bool maximum) {
    const int member = get_local_id(0);
    scratch[member] = x;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int span = TEAM / 2; span > 0; span /= 2) {
        if (member < span) {
            const floatv mine = scratch[member], other = scratch[member + span];
            scratch[member] = maximum ? LARGER(mine, other) : mine + other;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    x = scratch[0];
    barrier(CLK_LOCAL_MEM_FENCE);
    return x;
}
#endif
#define MEMBER ((int)(get_global_id(0) % TEAM))
// The vectors of a row that fall to this member.
#define FOR_MY_COLUMNS(col, cols) for (int col = MEMBER * VW; col + VW <= (cols); col += TEAM * VW)

// Opens a kernel with one work-item per vector of a [rows, cols] result. The grid is rounded up to whole groups.
#define ELEMENT(row, col)                                         \
    const int col = get_global_id(0) * VW, row = get_global_id(1); \
    if (col >= cols || row >= rows) return

// Norms treat each `width` columns as a row of their own, so that one kernel also serves per-head norms.
#define SEGMENT(x, index, col) PTR(x, (index) / per_row, (index) % per_row * width + (col))
