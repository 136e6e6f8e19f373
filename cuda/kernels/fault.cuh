// Bad values that only a kernel can find. It notes the first for the host, and never follows one.
#pragma once
#include "common.cuh"

enum FaultKind : u32 {
    NO_FAULT, BAD_INDEX, BAD_ID, BAD_LABEL, TOO_FEW_ROWS, SUM_OVERFLOW, RUNNING_SUM_OVERFLOW, ARITHMETIC_OVERFLOW,
};

struct Fault {
    u32 kind;
    double value;
    u64 len, count;

    // Whether this thread is the first to find a fault, and so must describe it.
    INLINE bool claim(u32 found) { return atomicCAS(&kind, u32(NO_FAULT), found) == NO_FAULT; }
};

// Only an index may count from the end.
INLINE bool is_valid_index(double value, u64 len, u32 kind) {
    return value == floor(value) && value < double(len) && value >= (kind == BAD_INDEX ? -double(len) : 0.0);
}

// Looks for the earliest bad value, so that the report does not depend on which thread came first.
OUT_OF_LINE void report_index(Fault* fault, const void* data, u32 dtype, u64 len, u32 kind) {
    if (!fault->claim(kind)) return;
    u64 position = 0;
    while (is_valid_index(load_as<double>(data, dtype, position), len, kind)) position++;
    fault->value = load_as<double>(data, dtype, position);
    fault->len = len;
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
        report_index(fault, data, dtype, len, kind);
        return -1;
    }
};
