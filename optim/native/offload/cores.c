// AdamW on one core, in a single pass over memory. The reference is torch's fused AdamW.

#include <math.h>
#include <stdint.h>

// A core's rate is set by how many cache lines it has asked for, and the hardware's own prefetcher stops at each page.
enum { BLOCK = 64, AHEAD = 512, LINE_BYTES = 64 };

typedef struct {
    float scale, kept, one_minus_beta1, one_minus_beta2, step, root_correction, eps;
} Rule;

static inline float from_bf16(uint16_t bits) {
    union { uint32_t bits; float value; } x = {(uint32_t)bits << 16};
    return x.value;
}

static inline uint16_t to_bf16(float value) {
    union { float value; uint32_t bits; } x = {value};
    return value != value ? 0x7FC0 : (x.bits + 0x7FFF + (x.bits >> 16 & 1)) >> 16;
}

static inline void prefetch(const void *start, int64_t index, int width) {
    for (int byte = 0; byte < BLOCK * width; byte += LINE_BYTES)
        __builtin_prefetch((const char *)start + (index + AHEAD) * width + byte, 0, 2);
}

static inline void update(float *restrict w, float *restrict m, float *restrict v, const float *g, int count, Rule r) {
    for (int i = 0; i < count; i++) {
        float clipped = g[i] * r.scale;
        m[i] += (clipped - m[i]) * r.one_minus_beta1;
        v[i] += (clipped * clipped - v[i]) * r.one_minus_beta2;
        w[i] = w[i] * r.kept - r.step * m[i] / (sqrtf(v[i]) * r.root_correction + r.eps);
    }
}

// The gradient is bf16 or fp32, by its `width` in bytes. The new weights also go to `rounded` in bf16, unless that is
// null. It may be the gradient's own memory.
void adamw(float *w, const void *gradient, float *m, float *v, uint16_t *rounded, int64_t size, int width, const Rule *r) {
    for (int64_t at = 0; at < size; at += BLOCK) {
        int count = size - at < BLOCK ? size - at : BLOCK;
        prefetch(w, at, 4), prefetch(gradient, at, width), prefetch(m, at, 4), prefetch(v, at, 4);
        float widened[BLOCK];
        if (width == 2)
            for (int i = 0; i < count; i++) widened[i] = from_bf16(((const uint16_t *)gradient)[at + i]);
        update(w + at, m + at, v + at, width == 2 ? widened : (const float *)gradient + at, count, *r);
        if (rounded)
            for (int i = 0; i < count; i++) rounded[at + i] = to_bf16(w[at + i]);
    }
}
