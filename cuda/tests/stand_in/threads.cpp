// A block's threads as fibers, and the barriers between them.
#include <signal.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <memory>

#include "stand_in.h"

Dimension threadIdx, blockIdx, blockDim, gridDim;
unsigned char* dynamic_shared;

// Saves the registers that a call must keep, and goes on with another stack. `ucontext` is fifty times slower.
extern "C" void switch_stacks(void** from, void* to);
asm(R"(
    .text
    .hidden switch_stacks
    .globl switch_stacks
switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
)");

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024;
// Not a power of two, so that the stacks' tops do not all share a cache set.
constexpr size_t STACK_BYTES = 32 * 1024 + 320;

// What a thread waits for: one of these, or the block's barrier on a line of the source.
constexpr int FINISHED = 0, AT_EXCHANGE = -1;

struct Fiber {
    void* stack;
    int waits_at;
} fibers[MOST_THREADS];

alignas(16) unsigned char stacks[MOST_THREADS][STACK_BYTES];
void* scheduler;
const Kernel* running;
const void* running_argument;

// Two sets, because a lane may post again while others still read.
Posting postings[2][WARP];
unsigned turn;

void pause_at(int place) {
    fibers[threadIdx.x].waits_at = place;
    switch_stacks(&fibers[threadIdx.x].stack, scheduler);
}

// A fiber is started once, and then runs the same thread of every block.
void serve() {
    for (;;) {
        running->run(running_argument);
        pause_at(FINISHED);
    }
}

// Runs a warp to its end or to the block's next barrier, and says which.
int run_warp(unsigned first, unsigned flip) {
    for (;; turn ^= 1) {
        for (unsigned lane = 0; lane < WARP; lane++) {
            threadIdx.x = first + (lane ^ flip);
            switch_stacks(&scheduler, fibers[threadIdx.x].stack);
        }
        const int place = fibers[first].waits_at;
        for (unsigned lane = 1; lane < WARP; lane++) {
            if (fibers[first + lane].waits_at != place) die("%s: a warp's lanes wait at different places", running->name);
        }
        if (place != AT_EXCHANGE) return place;
    }
}

struct sigaction earlier_handlers[NSIG];

void name_the_kernel(int signal) {
    if (running) {
        const char* what = signal == SIGILL ? "broke a bound or an alignment" : "touched memory that is not its own";
        fprintf(stderr, "stand-in driver: thread %u of block %u of %s %s\n", threadIdx.x, blockIdx.x, running->name, what);
    }
    // The instruction runs again, and fails as it would have without this.
    sigaction(signal, &earlier_handlers[signal], nullptr);
}

}  // namespace

void watch_for_crashes() {
    struct sigaction action = {};
    action.sa_handler = name_the_kernel;
    action.sa_flags = SA_ONSTACK;
    for (int signal : {SIGSEGV, SIGILL}) sigaction(signal, &action, &earlier_handlers[signal]);
}

void wait_for_block(int line) { pause_at(line); }

const Posting* exchange_in_warp(const Posting& mine) {
    Posting* all = postings[turn];
    all[threadIdx.x % WARP] = mine;
    pause_at(AT_EXCHANGE);
    return all;
}

void run_grid(const Kernel& kernel, const void* argument, unsigned blocks, unsigned threads, unsigned shared_bytes,
              bool in_reverse) {
    for (unsigned thread = 0; thread < threads; thread++) {
        if (fibers[thread].stack) continue;
        // Six saved registers, where to start, and the slot of a return address.
        void** top = reinterpret_cast<void**>(stacks[thread] + STACK_BYTES);
        top[-2] = reinterpret_cast<void*>(serve);
        fibers[thread].stack = top - 8;
    }
    static std::map<std::pair<unsigned, bool>, std::unique_ptr<Guarded>> shared_by_size;
    auto& shared = shared_by_size[{shared_bytes, in_reverse}];
    if (!shared) shared = std::make_unique<Guarded>(shared_bytes, in_reverse);
    dynamic_shared = shared->start;
    running = &kernel, running_argument = argument, gridDim.x = blocks, blockDim.x = threads;

    for (unsigned block = 0; block < blocks; block++) {
        blockIdx.x = in_reverse ? blocks - 1 - block : block;
        memset(shared->start, 0xff, shared_bytes);
        int place = FINISHED;
        do {
            for (unsigned done = 0; done < threads; done += WARP) {
                const int reached = in_reverse ? run_warp(threads - WARP - done, WARP - 1) : run_warp(done, 0);
                if (done > 0 && reached != place) die("%s: a block's warps wait at different places", kernel.name);
                place = reached;
            }
        } while (place != FINISHED);
    }
    running = nullptr;
}
