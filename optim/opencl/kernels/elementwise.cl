// One work-item per vector of the result. With VW = 1 these are the plain kernels.

#define SIZE const int rows, const int cols

__kernel void clear(SIZE, OUT(x)) {
    ELEMENT(row, col);
    VEC(x, row, col) = 0.0f;
}

// A bias is a matrix whose rows are 0 apart.
__kernel void add(SIZE, IN(addend), OUT(x)) {
    ELEMENT(row, col);
    VEC(x, row, col) += VEC(addend, row, col);
}

// Finishes a matrix product whose sum was cut into parts.
__kernel void add_parts(SIZE, const int count, IN(parts), const int adds, IN(addend), OUT(x)) {
    ELEMENT(row, col);
    floatv sum = adds ? VEC(addend, row, col) : (floatv)0.0f;
    _Pragma("unroll 4") for (int part = 0; part < count; part++) sum += VEC(parts, part * rows + row, col);
    VEC(x, row, col) = sum;
}

__kernel void embed(SIZE, INDICES(ids), IN(table), OUT(x)) {
    ELEMENT(row, col);
    VEC(x, row, col) = VEC(table, AT(ids, 0, row), col);
}

// `order` lists the tokens sorted by id. The first of each run adds up the whole run: OpenCL 1.2 has no float atomics,
// and this gives the same bits every time.
__kernel void embed_backward(SIZE, const int pad_id, INDICES(ids), INDICES(order), IN(d_x), OUT(d_table)) {
    ELEMENT(row, col);
    const int id = AT(ids, 0, AT(order, 0, row));
    if (id == pad_id || (row > 0 && AT(ids, 0, AT(order, 0, row - 1)) == id)) return;
    int last = row;  // by bisection, so that the loads of a long run do not wait for each other
    for (int beyond = rows; beyond - last > 1;) {
        const int middle = (last + beyond) / 2;
        if (AT(ids, 0, AT(order, 0, middle)) == id) last = middle;
        else beyond = middle;
    }
    floatv sum = 0.0f;
    _Pragma("unroll 8") for (int i = row; i <= last; i++) sum += VEC(d_x, AT(order, 0, i), col);
    VEC(d_table, id, col) += sum;
}

// In place; `cols` counts pairs. A direction of -1 turns back, which is the backward pass.
__kernel void rope(SIZE, const int pairs, const float direction, INDICES(positions), IN(cosines), IN(sines), OUT(x)) {
    ELEMENT(row, col);
    const int pair = col % pairs, at = 2 * col - pair, position = AT(positions, 0, row);
    const floatv cosine = VEC(cosines, position, pair), sine = direction * VEC(sines, position, pair);
    const floatv first = VEC(x, row, at), second = VEC(x, row, at + pairs);
    VEC(x, row, at) = first * cosine - second * sine;
    VEC(x, row, at + pairs) = second * cosine + first * sine;
}

INLINE floatv sigmoid(const floatv x) { return 1.0f / (1.0f + exponential(x < -80.0f ? (floatv)80.0f : -x)); }

__kernel void swiglu(SIZE, IN(gate_up), OUT(y)) {
    ELEMENT(row, col);
    const floatv gate = VEC(gate_up, row, col);
    VEC(y, row, col) = gate * sigmoid(gate) * VEC(gate_up, row, cols + col);
}

// Overwrites `gate_up` with its gradient.
__kernel void swiglu_backward(SIZE, IN(d_y), OUT(gate_up)) {
    ELEMENT(row, col);
    const floatv gate = VEC(gate_up, row, col), up = VEC(gate_up, row, cols + col), open = sigmoid(gate);
    const floatv d = VEC(d_y, row, col) * open;
    VEC(gate_up, row, col) = d * up * (1.0f + gate * (1.0f - open));
    VEC(gate_up, row, cols + col) = d * gate;
}

// torch's AdamW on gradients scaled by `clip`. The first `decayed` elements decay. `schedule` holds what changes with
// each step: 1 - lr * weight_decay, lr / (1 - beta1^t) and 1 / sqrt(1 - beta2^t). The rates are 1 - beta.
__kernel void adamw(SIZE, const int decayed, const float mean_rate, const float square_rate, const float eps,
                    IN(schedule), IN(clip), IN(gradients), OUT(means), OUT(squares), OUT(weights)) {
    ELEMENT(row, col);
    const floatv gradient = VEC(gradients, row, col) * AT(clip, 0, 0);
    const floatv mean = VEC(means, row, col) + mean_rate * (gradient - VEC(means, row, col));
    const floatv square = VEC(squares, row, col) + square_rate * (gradient * gradient - VEC(squares, row, col));
    const float kept = row * cols + col < decayed ? AT(schedule, 0, 0) : 1.0f;
    VEC(means, row, col) = mean;
    VEC(squares, row, col) = square;
    VEC(weights, row, col) = VEC(weights, row, col) * kept - AT(schedule, 0, 1) * mean / (sqrt(square) * AT(schedule, 0, 2) + eps);
}
