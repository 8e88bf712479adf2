// A first port: one work-item per output, no local memory, no vectors. Each is the reference for a faster kernel.

#define SIZE const int rows, const int cols
#define ITEM(index, count)              \
    const int index = get_global_id(0); \
    if (index >= (count)) return

__kernel void matmul(SIZE, const int depth, const int a_t, const int b_t, IN(a), IN(b), const int adds, IN(addend), OUT(c)) {
    ELEMENT(row, col);
    __global const float *left = a_t ? PTR(a, 0, row) : PTR(a, row, 0), *right = b_t ? PTR(b, col, 0) : PTR(b, 0, col);
    const int left_step = a_t ? a_ld : 1, right_step = b_t ? 1 : b_ld;
    float sum = 0.0f;
    for (int i = 0; i < depth; i++) sum += left[i * left_step] * right[i * right_step];
    AT(c, row, col) = adds ? AT(addend, row, col) + sum : sum;
}

// RMSNorm. `rows` counts segments of `width` columns.

__kernel void norm_rstd(const int count, const int per_row, const int width, const float eps, IN(x), OUT(rstd)) {
    ITEM(index, count);
    float squares = 0.0f;
    for (int col = 0; col < width; col++) squares += *SEGMENT(x, index, col) * *SEGMENT(x, index, col);
    AT(rstd, 0, index) = rsqrt(squares / width + eps);
}

__kernel void norm_apply(SIZE, const int per_row, IN(x), IN(weight), IN(rstd), OUT(y)) {
    ELEMENT(index, col);
    const int width = cols;
    *SEGMENT(y, index, col) = *SEGMENT(x, index, col) * AT(rstd, 0, index) * AT(weight, 0, col);
}

__kernel void norm_backward_weight(const int count, const int per_row, const int width, IN(x), IN(rstd), IN(d_y),
                                   const int adds, OUT(d_weight)) {
    ITEM(col, width);
    float sum = 0.0f;
    for (int index = 0; index < count; index++) sum += *SEGMENT(d_y, index, col) * *SEGMENT(x, index, col) * AT(rstd, 0, index);
    AT(d_weight, 0, col) = adds ? AT(d_weight, 0, col) + sum : sum;
}

__kernel void norm_backward_pulls(const int count, const int per_row, const int width, IN(x), IN(weight), IN(d_y), OUT(pulls)) {
    ITEM(index, count);
    float sum = 0.0f;
    for (int col = 0; col < width; col++) sum += *SEGMENT(d_y, index, col) * AT(weight, 0, col) * *SEGMENT(x, index, col);
    AT(pulls, 0, index) = sum / width;
}

__kernel void norm_backward_input(SIZE, const int per_row, IN(x), IN(weight), IN(rstd), IN(pulls), IN(d_y),
                                  const int adds, OUT(d_x)) {
    ELEMENT(index, col);
    const int width = cols;
    const float row_rstd = AT(rstd, 0, index), pull = AT(pulls, 0, index) * row_rstd * row_rstd;
    const float through = row_rstd * (*SEGMENT(d_y, index, col) * AT(weight, 0, col) - *SEGMENT(x, index, col) * pull);
    *SEGMENT(d_x, index, col) = adds ? *SEGMENT(d_x, index, col) + through : through;
}

// Softmax, for attention and for the loss.

__kernel void row_logsumexp(SIZE, IN(x), OUT(lse)) {
    ITEM(row, rows);
    float row_max = LOWEST, row_sum = 0.0f, lost = 0.0f;
    for (int col = 0; col < cols; col++) row_max = fmax(row_max, AT(x, row, col));
    for (int col = 0; col < cols; col++) {  // compensated: a row can hold 100,000 terms
        const float term = exp(AT(x, row, col) - row_max) - lost, next = row_sum + term;
        lost = (next - row_sum) - term;
        row_sum = next;
    }
    AT(lse, 0, row) = row_max + log(row_sum);
}

__kernel void softmax(SIZE, IN(lse), OUT(x)) {
    ELEMENT(row, col);
    AT(x, row, col) = exp(AT(x, row, col) - AT(lse, 0, row));
}

__kernel void row_losses(const int rows, INDICES(targets), IN(scale), IN(lse), IN(logits), OUT(losses)) {
    ITEM(row, rows);
    const int target = AT(targets, 0, row);
    AT(losses, 0, row) = target < 0 ? 0.0f : (AT(lse, 0, row) - AT(logits, row, target)) * AT(scale, 0, 0);
}

__kernel void logit_gradients(SIZE, INDICES(targets), IN(scale), IN(lse), OUT(logits)) {
    ELEMENT(row, col);
    const int target = AT(targets, 0, row);
    const float p = exp(AT(logits, row, col) - AT(lse, 0, row));
    AT(logits, row, col) = target < 0 ? 0.0f : (p - (col == target)) * AT(scale, 0, 0);
}

// Attention through a stored matrix with a row for each sequence, head and query, and a column for each key.

#define HEADS const int length, const int heads, const int sharing, const int head_dim

// pairs[query][key] = scale * own[query] . other[key], or `masked` where the query does not see the key.
__kernel void pair_dots(SIZE, HEADS, const float scale, const float masked, INDICES(positions), IN(own), IN(other), OUT(pairs)) {
    ELEMENT(row, key);
    const int query = row % length, head = row / length % heads, start = row / length / heads * length;
    float sum = 0.0f;
    const bool visible = key <= query && key >= query - AT(positions, 0, start + query);
    if (visible)
        for (int d = 0; d < head_dim; d++)
            sum += AT(own, start + query, head * head_dim + d) * AT(other, start + key, head / sharing * head_dim + d);
    AT(pairs, row, key) = visible ? sum * scale : masked;
}

// out[query] = the sum over keys of pairs[query][key] other[key]
__kernel void mix_keys(SIZE, HEADS, IN(pairs), IN(other), OUT(out)) {
    ELEMENT(token, col);
    const int query = token % length, start = token - query, head = col / head_dim;
    float sum = 0.0f;
    for (int key = 0; key <= query; key++)
        sum += AT(pairs, start * heads + head * length + query, key) * AT(other, start + key, head / sharing * head_dim + col % head_dim);
    AT(out, token, col) = sum;
}

// out[key] = the sum, over queries and the heads that share the key, of pairs[query][key] other[query]
__kernel void mix_queries(SIZE, HEADS, IN(pairs), IN(other), OUT(out)) {
    ELEMENT(token, col);
    const int key = token % length, start = token - key, kv_head = col / head_dim;
    float sum = 0.0f;
    for (int head = kv_head * sharing; head < (kv_head + 1) * sharing; head++)
        for (int query = key; query < length; query++)
            sum += AT(pairs, start * heads + head * length + query, key) * AT(other, start + query, head * head_dim + col % head_dim);
    AT(out, token, col) = sum;
}

__kernel void row_dots(SIZE, IN(x), IN(y), OUT(dots)) {
    ITEM(row, rows);
    float sum = 0.0f;
    for (int col = 0; col < cols; col++) sum += AT(x, row, col) * AT(y, row, col);
    AT(dots, 0, row) = sum;
}

// Turns the gradient of the weights into that of the unscaled scores.
__kernel void softmax_backward(SIZE, const float scale, IN(weights), IN(dots), OUT(d_weights)) {
    ELEMENT(row, col);
    AT(d_weights, row, col) = scale * AT(weights, row, col) * (AT(d_weights, row, col) - AT(dots, 0, row));
}
