// The recurrences of the LSTM, the GRU and the plain RNN, and their gradients.
//
// While the recurrent kernel is small enough to stay in cache, one launch does everything: a block takes
// one sequence through all its steps. Otherwise each step is a product, and then one fused launch here.
#include "math.cuh"

enum Cell : u32 { SIMPLE, GRU, LSTM };

constexpr u32 MOST_THREADS = 512;

// The operands are those of core's Recurrent and RecurrentGradient. One that is absent is null.
struct RecurrentArgs {
    // Going forwards the projections, and going backwards the gradient of the states.
    const float* given;
    const float *kernel, *first_state, *first_cell;
    const u8* mask;
    // Going forwards a GRU's bias, and going backwards the gradient of an LSTM's cells.
    const float* extra;
    float *states, *cells, *gates;
    float *of_projected, *of_gru_sums, *of_first_state, *of_first_cell;
    // For single steps: what passes around the product going backwards, and the product's parts.
    float2* carried;
    const float* parts;
    u32 part_count, step;
    u32 cell, batch, steps, units, sums;

    // What came before a step: the previous row of `all`, or the sequence's row of `first`.
    INLINE float before(const float* all, const float* first, u32 sequence, u32 step, u32 unit) const {
        if (step > 0) return all[(sequence * steps + step - 1) * units + unit];
        return first ? first[sequence * units + unit] : 0.0f;
    }

    INLINE float sum_of_parts(u32 len, u32 at) const {
        float total = 0.0f;
#pragma unroll 4
        for (u32 part = 0; part < part_count; part++) total += parts[part * len + at];
        return total;
    }
};

// Finishes one unit of one step, given its recurrent sum for each gate. Returns the new state.
template <class Sums> INLINE float finish_step(const RecurrentArgs& a, u32 sequence, u32 step, u32 unit, Sums recurrent) {
    const u32 row = sequence * a.steps + step, units = a.units, at = row * units + unit;
    const float* projected = a.given + (row * a.sums + unit);
    float* gates = a.gates + (row * a.sums + unit);
    const bool is_masked = a.mask && !a.mask[row];
    const float old_state = a.before(a.states, a.first_state, sequence, step, unit);
    auto sum = [&](u32 gate) { return recurrent(gate) + __ldg(projected + gate * units); };
    float state;
    if (a.cell == LSTM) {
        const float old = a.before(a.cells, a.first_cell, sequence, step, unit);
        const float sums[4] = {sum(0), sum(1), sum(2), sum(3)};
        const float input = sigmoid(sums[0]), forget = sigmoid(sums[1]);
        const float candidate = hyperbolic_tangent(sums[2]), output = sigmoid(sums[3]);
        const float cell = is_masked ? old : fmaf(forget, old, input * candidate);
        gates[0] = input, gates[units] = forget, gates[2 * units] = candidate, gates[3 * units] = output;
        a.cells[at] = cell;
        state = output * hyperbolic_tangent(cell);
    } else if (a.cell == GRU) {
        const float sums[3] = {sum(0), sum(1), recurrent(2) + (a.extra ? a.extra[unit] : 0.0f)};
        const float of_input = __ldg(projected + 2 * units), update = sigmoid(sums[0]), reset = sigmoid(sums[1]);
        const float candidate = hyperbolic_tangent(fmaf(reset, sums[2], of_input));
        gates[0] = update, gates[units] = reset, gates[2 * units] = candidate;
        a.cells[at] = sums[2];
        state = fmaf(update, old_state - candidate, candidate);
    } else {
        state = gates[0] = hyperbolic_tangent(sum(0));
    }
    return a.states[at] = is_masked ? old_state : state;
}

// Shared memory has the state and the sums.
KERNEL(recur, MOST_THREADS, 2, RecurrentArgs) {
    float *state = shared_at<float>(0), *sums = state + a.units;
    for (u32 unit = threadIdx.x; unit < a.units; unit += blockDim.x) {
        state[unit] = a.before(nullptr, a.first_state, blockIdx.x, 0, unit);
    }
    for (u32 step = 0; step < a.steps; step++) {
        __syncthreads();
        const u32 depth = step > 0 || a.first_state ? a.units : 0;
        for (u32 column = threadIdx.x; column < a.sums; column += blockDim.x) {
            float total = 0.0f;
#pragma unroll 16
            for (u32 unit = 0; unit < depth; unit++) total = fmaf(state[unit], __ldg(a.kernel + (unit * a.sums + column)), total);
            sums[column] = total;
        }
        __syncthreads();
        for (u32 unit = threadIdx.x; unit < a.units; unit += blockDim.x) {
            state[unit] = finish_step(a, blockIdx.x, step, unit, [&](u32 gate) { return sums[gate * a.units + unit]; });
        }
    }
}

KERNEL(recur_one_step, THREADS, 4, RecurrentArgs) {
    const u32 at = u32(thread_position()), sequence = at / a.units, unit = at % a.units;
    if (sequence >= a.batch) return;
    finish_step(a, sequence, a.step, unit, [&](u32 gate) {
        return a.sum_of_parts(a.batch * a.sums, sequence * a.sums + gate * a.units + unit);
    });
}

// Writes the gradients of one unit's sums at one step, and tells `recurrent` those that go through the
// product. `carried` is the gradient of the state and of the cell, and the result is what goes around.
template <class Sums>
INLINE float2 step_gradient(const RecurrentArgs& a, u32 sequence, u32 step, u32 unit, float2 carried, Sums recurrent) {
    const u32 row = sequence * a.steps + step, units = a.units, at = row * units + unit, place = row * a.sums + unit;
    const bool is_masked = a.mask && !a.mask[row];
    const float of_state = a.given[at] + carried.x;
    auto gate = [&](u32 index) { return __ldg(a.gates + (place + index * units)); };
    auto write = [&](float* to, u32 index, float gradient) { return to[place + index * units] = is_masked ? 0.0f : gradient; };
    auto write_both = [&](u32 index, float gradient) { recurrent(index, write(a.of_projected, index, gradient)); };
    float2 around = make_float2(0.0f, 0.0f);
    if (a.cell == LSTM) {
        const float input = gate(0), forget = gate(1), candidate = gate(2), output = gate(3);
        const float old = a.before(a.cells, a.first_cell, sequence, step, unit);
        const float passed = carried.y + (a.extra ? a.extra[at] : 0.0f), squashed = hyperbolic_tangent(a.cells[at]);
        const float of_cell = fmaf(of_state * output, 1.0f - squashed * squashed, passed);
        write_both(0, of_cell * candidate * input * (1.0f - input));
        write_both(1, of_cell * old * forget * (1.0f - forget));
        write_both(2, of_cell * input * (1.0f - candidate * candidate));
        write_both(3, of_state * squashed * output * (1.0f - output));
        around.y = is_masked ? passed : of_cell * forget;
    } else if (a.cell == GRU) {
        const float update = gate(0), reset = gate(1), candidate = gate(2);
        const float old = a.before(a.states, a.first_state, sequence, step, unit);
        const float of_candidate = of_state * (1.0f - update) * (1.0f - candidate * candidate);
        const float gradients[3] = {of_state * (old - candidate) * update * (1.0f - update),
                                    of_candidate * a.cells[at] * reset * (1.0f - reset), of_candidate};
#pragma unroll
        for (u32 index = 0; index < 3; index++) {
            write(a.of_projected, index, gradients[index]);
            recurrent(index, write(a.of_gru_sums, index, index == 2 ? of_candidate * reset : gradients[index]));
        }
        around.x = of_state * update;
    } else {
        write_both(0, of_state * (1.0f - gate(0) * gate(0)));
    }
    if (is_masked) around.x = of_state;
    return around;
}

INLINE void write_first_gradients(const RecurrentArgs& a, u32 at, float2 carried) {
    if (a.first_state) a.of_first_state[at] = carried.x;
    if (a.first_cell) a.of_first_cell[at] = carried.y;
}

// Shared memory has what is carried, and the gradients of the sums. Eight lanes share a row of the kernel.
KERNEL(recur_backwards, MOST_THREADS, 2, RecurrentArgs) {
    constexpr u32 TEAM = 8, LOADS = 16;
    float2* carried = shared_at<float2>(0);
    float* of_sums = shared_at<float>(a.units * sizeof(float2));
    for (u32 unit = threadIdx.x; unit < a.units; unit += blockDim.x) carried[unit] = make_float2(0.0f, 0.0f);
    for (u32 step = a.steps; step-- > 0;) {
        for (u32 unit = threadIdx.x; unit < a.units; unit += blockDim.x) {
            carried[unit] = step_gradient(a, blockIdx.x, step, unit, carried[unit],
                                          [&](u32 gate, float gradient) { of_sums[gate * a.units + unit] = gradient; });
        }
        if (step == 0 && !a.first_state) break;
        __syncthreads();
        for (u32 first = 0; first < a.units; first += blockDim.x / TEAM) {
            const u32 unit = first + threadIdx.x / TEAM, end = unit < a.units ? a.sums : 0;
            float total = 0.0f;
#pragma unroll 1
            for (u32 column = threadIdx.x % TEAM; column < end; column += LOADS * TEAM) {
                // All are asked for before any is used, so that their latencies overlap.
                const float* from = a.kernel + (unit * a.sums + column);
                float weights[LOADS];
#pragma unroll
                for (u32 i = 0; i < LOADS; i++) weights[i] = column + i * TEAM < end ? __ldg(from + i * TEAM) : 0.0f;
#pragma unroll
                for (u32 i = 0; i < LOADS; i++) {
                    total = fmaf(column + i * TEAM < end ? of_sums[column + i * TEAM] : 0.0f, weights[i], total);
                }
            }
            total = sum_across(total, 1, TEAM);
            if (threadIdx.x % TEAM == 0 && unit < a.units) carried[unit].x += total;
        }
        __syncthreads();
    }
    for (u32 unit = threadIdx.x; unit < a.units; unit += blockDim.x) {
        write_first_gradients(a, blockIdx.x * a.units + unit, carried[unit]);
    }
}

// `step` is the number of steps still to do, and with none the first state's gradients are written.
KERNEL(recur_one_step_backwards, THREADS, 4, RecurrentArgs) {
    const u32 at = u32(thread_position()), sequence = at / a.units, unit = at % a.units;
    if (sequence >= a.batch) return;
    float2 carried = a.step == a.steps ? make_float2(0.0f, 0.0f) : a.carried[at];
    carried.x += a.sum_of_parts(a.batch * a.units, at);
    if (a.step == 0) return write_first_gradients(a, at, carried);
    a.carried[at] = step_gradient(a, sequence, a.step - 1, unit, carried, [](u32, float) {});
}
