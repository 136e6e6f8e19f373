// The recurrences of the LSTM, the GRU and the plain RNN, and their gradients.
//
// While the recurrent kernel is small enough to stay in cache, one launch does everything: a block takes
// one sequence through all its steps. Otherwise each step is a product, and then one fused launch here.
#include "math.cuh"
#include "weights.cuh"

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

// What one unit's step reads from memory. It is asked for before the product, which hides the wait.
struct StepInputs {
    float projected[4], bias;
    u32 is_kept;

    INLINE StepInputs(const RecurrentArgs& a, u32 sequence, u32 step, u32 unit) {
        const u32 row = sequence * a.steps + step;
#pragma unroll
        for (u32 gate = 0; gate < 4; gate++) {
            const u32 column = gate * a.units + unit;
            projected[gate] = column < a.sums ? __ldg(a.given + (row * a.sums + column)) : 0.0f;
        }
        bias = a.extra ? __ldg(a.extra + unit) : 0.0f;
        is_kept = a.mask ? __ldg(a.mask + row) : 1;
    }
};

// A unit's state and its cell, before a step.
INLINE float2 state_before(const RecurrentArgs& a, u32 sequence, u32 step, u32 unit) {
    const float cell = a.cell == LSTM ? a.before(a.cells, a.first_cell, sequence, step, unit) : 0.0f;
    return make_float2(a.before(a.states, a.first_state, sequence, step, unit), cell);
}

// Finishes one unit of one step, given its recurrent sum for each gate. Returns the new state and cell.
template <class Sums>
INLINE float2 finish_step(const RecurrentArgs& a, u32 sequence, u32 step, u32 unit, const StepInputs& inputs,
                          float2 old, Sums recurrent) {
    const u32 row = sequence * a.steps + step, units = a.units, at = row * units + unit;
    float* gates = a.gates + (row * a.sums + unit);
    auto sum = [&](u32 gate) { return recurrent(gate) + inputs.projected[gate]; };
    float2 next = old;
    if (a.cell == LSTM) {
        const float sums[4] = {sum(0), sum(1), sum(2), sum(3)};
        const float input = sigmoid(sums[0]), forget = sigmoid(sums[1]);
        const float candidate = hyperbolic_tangent(sums[2]), output = sigmoid(sums[3]);
        if (inputs.is_kept) next.y = fmaf(forget, old.y, input * candidate);
        gates[0] = input, gates[units] = forget, gates[2 * units] = candidate, gates[3 * units] = output;
        a.cells[at] = next.y;
        next.x = output * hyperbolic_tangent(next.y);
    } else if (a.cell == GRU) {
        const float sums[3] = {sum(0), sum(1), recurrent(2) + inputs.bias};
        const float update = sigmoid(sums[0]), reset = sigmoid(sums[1]);
        const float candidate = hyperbolic_tangent(fmaf(reset, sums[2], inputs.projected[2]));
        gates[0] = update, gates[units] = reset, gates[2 * units] = candidate;
        a.cells[at] = sums[2];
        next.x = fmaf(update, old.x - candidate, candidate);
    } else {
        next.x = gates[0] = hyperbolic_tangent(sum(0));
    }
    if (!inputs.is_kept) next.x = old.x;
    a.states[at] = next.x;
    return next;
}

// Shared memory has the state, padded to whole groups, and the sums. There is a thread for each unit, at least.
KERNEL(recur, MOST_THREADS, 1, RecurrentArgs) {
    const u32 groups = (a.units + GROUP - 1) / GROUP, unit = lesser(threadIdx.x, a.units - 1);
    const bool has_unit = threadIdx.x < a.units;
    float *state = shared_at<float>(0), *sums = state + groups * GROUP;
    auto weights_of = [&](u32 column) {
        return [&a, column](u32 quad) {
            auto one = [&](u32 row) {
                return row < a.units && column < a.sums ? __ldg(a.kernel + (row * a.sums + column)) : 0.0f;
            };
            return make_float4(one(4 * quad), one(4 * quad + 1), one(4 * quad + 2), one(4 * quad + 3));
        };
    };
    const HeldWeights<1> held(weights_of(threadIdx.x));
    float2 own = state_before(a, blockIdx.x, 0, unit);
    if (threadIdx.x < groups * GROUP) state[threadIdx.x] = has_unit ? own.x : 0.0f;
    for (u32 step = 0; step < a.steps; step++) {
        const StepInputs inputs(a, blockIdx.x, step, unit);
        __syncthreads();
        const u32 depth = step > 0 || a.first_state ? groups : 0;
#pragma unroll 1
        for (u32 column = threadIdx.x; column < a.sums; column += blockDim.x) {
            sums[column] = held.dot(column == threadIdx.x, weights_of(column), state, depth);
        }
        __syncthreads();
        if (has_unit) {
            own = finish_step(a, blockIdx.x, step, unit, inputs, own,
                              [&](u32 gate) { return sums[gate * a.units + unit]; });
            state[unit] = own.x;
        }
    }
}

KERNEL(recur_one_step, THREADS, 4, RecurrentArgs) {
    const u32 at = u32(thread_position()), sequence = at / a.units, unit = at % a.units;
    if (sequence >= a.batch) return;
    const StepInputs inputs(a, sequence, a.step, unit);
    finish_step(a, sequence, a.step, unit, inputs, state_before(a, sequence, a.step, unit), [&](u32 gate) {
        return a.sum_of_parts(a.batch * a.sums, sequence * a.sums + gate * a.units + unit);
    });
}

// What the gradient of one unit's step reads from memory.
struct GradientInputs {
    float gates[4], of_state, of_cell, cell;
    // The cell of an LSTM before the step, or else the state.
    float old;
    u32 is_kept;

    INLINE GradientInputs(const RecurrentArgs& a, u32 sequence, u32 step, u32 unit) {
        const u32 row = sequence * a.steps + step, at = row * a.units + unit;
#pragma unroll
        for (u32 gate = 0; gate < 4; gate++) {
            const u32 column = gate * a.units + unit;
            gates[gate] = column < a.sums ? __ldg(a.gates + (row * a.sums + column)) : 0.0f;
        }
        of_state = __ldg(a.given + at);
        of_cell = a.extra ? __ldg(a.extra + at) : 0.0f;
        cell = a.cell == SIMPLE ? 0.0f : __ldg(a.cells + at);
        const bool is_lstm = a.cell == LSTM;
        old = a.before(is_lstm ? a.cells : a.states, is_lstm ? a.first_cell : a.first_state, sequence, step, unit);
        is_kept = a.mask ? __ldg(a.mask + row) : 1;
    }
};

// Writes the gradients of one unit's sums at one step, and tells `recurrent` those that go through the
// product. `carried` is the gradient of the state and of the cell, and the result is what goes around.
template <class Sums>
INLINE float2 step_gradient(const RecurrentArgs& a, u32 sequence, u32 step, u32 unit, const GradientInputs& inputs,
                            float2 carried, Sums recurrent) {
    const u32 place = (sequence * a.steps + step) * a.sums + unit;
    const float of_state = inputs.of_state + carried.x, old = inputs.old;
    const float* gates = inputs.gates;
    auto write = [&](float* to, u32 index, float gradient) {
        return to[place + index * a.units] = inputs.is_kept ? gradient : 0.0f;
    };
    auto write_both = [&](u32 index, float gradient) { recurrent(index, write(a.of_projected, index, gradient)); };
    float2 around = make_float2(0.0f, 0.0f);
    if (a.cell == LSTM) {
        const float input = gates[0], forget = gates[1], candidate = gates[2], output = gates[3];
        const float passed = carried.y + inputs.of_cell, squashed = hyperbolic_tangent(inputs.cell);
        const float of_cell = fmaf(of_state * output, 1.0f - squashed * squashed, passed);
        write_both(0, of_cell * candidate * input * (1.0f - input));
        write_both(1, of_cell * old * forget * (1.0f - forget));
        write_both(2, of_cell * input * (1.0f - candidate * candidate));
        write_both(3, of_state * squashed * output * (1.0f - output));
        around.y = inputs.is_kept ? of_cell * forget : passed;
    } else if (a.cell == GRU) {
        const float update = gates[0], reset = gates[1], candidate = gates[2];
        const float of_candidate = of_state * (1.0f - update) * (1.0f - candidate * candidate);
        const float gradients[3] = {of_state * (old - candidate) * update * (1.0f - update),
                                    of_candidate * inputs.cell * reset * (1.0f - reset), of_candidate};
#pragma unroll
        for (u32 index = 0; index < 3; index++) {
            write(a.of_projected, index, gradients[index]);
            recurrent(index, write(a.of_gru_sums, index, index == 2 ? of_candidate * reset : gradients[index]));
        }
        around.x = of_state * update;
    } else {
        write_both(0, of_state * (1.0f - gates[0] * gates[0]));
    }
    if (!inputs.is_kept) around.x = of_state;
    return around;
}

INLINE void write_first_gradients(const RecurrentArgs& a, u32 at, float2 carried) {
    if (a.first_state) a.of_first_state[at] = carried.x;
    if (a.first_cell) a.of_first_cell[at] = carried.y;
}

// Shared memory has the gradients of the sums, padded to whole groups for each of a team, and what they give for each
// unit through the kernel. A team of lanes shares a row of the kernel, a quad each in turn.
KERNEL(recur_backwards, MOST_THREADS, 1, RecurrentArgs) {
    constexpr u32 TEAM = 4;
    const u32 groups = (a.sums + TEAM * GROUP - 1) / (TEAM * GROUP), member = threadIdx.x % TEAM;
    const u32 unit = lesser(threadIdx.x, a.units - 1);
    const bool has_unit = threadIdx.x < a.units;
    float *of_sums = shared_at<float>(0), *through = of_sums + groups * TEAM * GROUP;
    auto weights_of = [&](u32 row) {
        return [&a, row, member](u32 quad) {
            const u32 column = 4 * (quad * TEAM + member), end = row < a.units ? a.sums : 0;
            const float* from = a.kernel + (row * a.sums + column);
            auto one = [&](u32 by) { return column + by < end ? __ldg(from + by) : 0.0f; };
            if (a.sums % 4) return make_float4(one(0), one(1), one(2), one(3));
            return column < end ? __ldg(reinterpret_cast<const float4*>(from)) : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
        };
    };
    const HeldWeights<TEAM> held(weights_of(threadIdx.x / TEAM));
    for (u32 column = a.sums + threadIdx.x; column < groups * TEAM * GROUP; column += blockDim.x) {
        of_sums[column] = 0.0f;
    }
    float2 carried = make_float2(0.0f, 0.0f);
    GradientInputs inputs(a, blockIdx.x, a.steps - 1, unit);
    for (u32 step = a.steps; step-- > 0;) {
        if (has_unit) {
            carried = step_gradient(a, blockIdx.x, step, unit, inputs, carried,
                                    [&](u32 gate, float gradient) { of_sums[gate * a.units + unit] = gradient; });
            if (step > 0) inputs = GradientInputs(a, blockIdx.x, step - 1, unit);
        }
        if (step == 0 && !a.first_state) break;
        __syncthreads();
#pragma unroll 1
        for (u32 first = 0; first < a.units; first += blockDim.x / TEAM) {
            const u32 row = first + threadIdx.x / TEAM;
            const float share = held.dot(first == 0, weights_of(row), of_sums + 4 * member, groups);
            const float total = sum_across(share, 1, TEAM);
            if (member == 0 && row < a.units) through[row] = total;
        }
        __syncthreads();
        carried.x += through[unit];
    }
    if (has_unit) write_first_gradients(a, blockIdx.x * a.units + unit, carried);
}

// `step` is the number of steps still to do, and with none the first state's gradients are written.
KERNEL(recur_one_step_backwards, THREADS, 4, RecurrentArgs) {
    const u32 at = u32(thread_position()), sequence = at / a.units, unit = at % a.units;
    if (sequence >= a.batch) return;
    float2 carried = a.step == a.steps ? make_float2(0.0f, 0.0f) : a.carried[at];
    carried.x += a.sum_of_parts(a.batch * a.units, at);
    if (a.step == 0) return write_first_gradients(a, at, carried);
    const GradientInputs inputs(a, sequence, a.step - 1, unit);
    a.carried[at] = step_gradient(a, sequence, a.step - 1, unit, inputs, carried, [](u32, float) {});
}
