// A stand-in for the NVIDIA driver, for tests only. It runs the kernels' own sources, or their PTX, on the CPU, and is
// stricter than a card: what the driver's documentation forbids or leaves undefined ends the process.
#pragma once
#include <cstddef>
#include <cstdint>

[[noreturn]] void die(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Every kernel enters itself in a list when the library loads.
struct Kernel {
    const char* name;
    void (*run)(const void* argument);
    size_t argument_bytes;
    const Kernel* next;

    static const Kernel* first;
    Kernel(const char* name, void (*run)(const void*), size_t argument_bytes)
        : name(name), run(run), argument_bytes(argument_bytes), next(first) {
        first = this;
    }
};

// Memory that starts as NaN between two pages that cannot be touched. One end meets its page, to within
// 16 bytes of alignment, and the slack is checked when it is freed.
class Guarded {
public:
    Guarded(size_t bytes, bool meets_front);
    Guarded(const Guarded&) = delete;
    ~Guarded();

    unsigned char* start;
    const size_t bytes;

private:
    unsigned char* pages;
    size_t room;
};

// Runs a grid a block at a time, with a block's threads as fibers. Each warp runs as far ahead of the next
// as the barriers allow, so a missing barrier shows in one of the two orders.
void run_grid(const Kernel& kernel, const void* argument, unsigned blocks, unsigned threads, unsigned shared_bytes,
              bool in_reverse);

// Has a kernel that crashes named before the process ends.
void watch_for_crashes();

// What the running thread sees.
struct Dimension {
    unsigned x;
};
extern Dimension threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* dynamic_shared;

void wait_for_block(int line);

// Has the PTX interpreter run the kernel's epilogue, on a position, a count, a step and the bits of four results.
void queue_epilogue(const uint32_t (&operands)[7]);

// Posts a value, waits until the whole warp has, and returns what each lane posted.
struct Posting {
    alignas(8) unsigned char bytes[24];
};
const Posting* exchange_in_warp(const Posting& mine);
