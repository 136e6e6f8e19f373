// Bad values that only a kernel can find. It notes the first for the host, and never follows one.
#pragma once
#include "common.cuh"

enum FaultKind : u32 {
    NO_FAULT, BAD_INDEX, BAD_ID, BAD_LABEL, TOO_FEW_ROWS, SUM_OVERFLOW, RUNNING_SUM_OVERFLOW, ARITHMETIC_OVERFLOW,
};

struct Fault {
    u32 kind;
    // Set by any fusion that finds the plan halted. The report is then complete, and later steps leave it alone.
    u32 is_closed;
    // For a bad index: the complement of its position above the bits of its value, so the earliest is the largest.
    // For too few rows: the first row.
    u64 value;
    u64 len, count;
    // Tells the tensor with the bad index from others.
    u64 owner;

    // Whether this thread is the first to find a fault, and so must describe it.
    INLINE bool claim(u32 found) { return atomicCAS(&kind, u32(NO_FAULT), found) == NO_FAULT; }
};

// Only an index may count from the end.
INLINE bool is_valid_index(double value, u64 len, u32 kind) {
    return value == floor(value) && value < double(len) && value >= (kind == BAD_INDEX ? -double(len) : 0.0);
}

// A tensor of any type whose values pick among `len` things.
struct Indices {
    const void* data;
    Fault* fault;
    u64 len;
    u32 dtype, kind;

    // The choice at `position`, or -1 if it is bad.
    INLINE i64 get(u64 position) const {
        if (dtype == I32) {
            // The usual case needs no double precision, which most cards do slowly.
            int value = static_cast<const int*>(data)[position];
            if (value >= 0 && u64(value) < len) return value;
        }
        double value = load_as<double>(data, dtype, position);
        if (is_valid_index(value, len, kind)) return value < 0 ? i64(len) + i64(value) : i64(value);
        report(position, dtype == I32 ? u32(int(value)) : __float_as_uint(float(value)));
        return -1;
    }

    // Every thread with a bad value reports it and the earliest stays, whichever thread came first.
    INLINE void report(u64 position, u32 bits) const {
        const u32 earlier_kind = atomicCAS(&fault->kind, u32(NO_FAULT), kind);
        if ((earlier_kind != NO_FAULT && earlier_kind != kind) || fault->is_closed) return;
        const u64 owner = u64(data) ^ len << 40, earlier_owner = atomicCAS(&fault->owner, 0ull, owner);
        if (earlier_owner != 0 && earlier_owner != owner) return;
        if (earlier_owner == 0) fault->len = len, fault->count = dtype == I32;
        atomicMax(&fault->value, u64(~u32(lesser(position, u64(~0u)))) << 32 | bits);
    }
};
