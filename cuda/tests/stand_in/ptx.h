// An interpreter of PTX, for generated kernels and for checking what nvcc made of the others. It runs a warp at
// a time, and ends the process at an access that is out of bounds, misaligned or in a race, or at a barrier that
// not every thread comes to.
#pragma once
#include <array>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "stand_in.h"

namespace ptx {

constexpr unsigned WARP = 32;
constexpr uint32_t ALL_LANES = ~0u;

// A register of each lane. A narrower value is in the low bits.
struct alignas(32) Register {
    uint64_t lanes[WARP];
    uint64_t& operator[](unsigned lane) { return lanes[lane]; }
};

enum class Space { GLOBAL, SHARED, LOCAL, PARAM };

// Outside global memory, variable i has the address (i + 1) * VARIABLE_STEP, so no overrun lands in the next.
constexpr uint32_t VARIABLE_STEP = 1 << 20;

struct Variable {
    Space space;
    // Zero for the shared memory whose size the launch gives.
    size_t bytes;
};

struct Block;

struct Warp {
    Block* block;
    unsigned first_thread;
    std::vector<Register> registers;
    // Each lane's next instruction.
    std::array<uint32_t, WARP> next;
    uint32_t alive;
    // Each lane's asynchronous copies, by their groups. The last group is still open.
    std::array<std::deque<std::vector<std::function<void()>>>, WARP> copies;

    // The host's address for an access by one lane.
    unsigned char* locate(Space space, uint64_t address, unsigned bytes, unsigned lane, bool writes);
};

using Action = std::function<void(Warp&, uint32_t lanes)>;

// WHOLE_WARP is for an action that all the lanes take together.
enum class Flow { PLAIN, WHOLE_WARP, BRANCH, BARRIER, EXIT };

struct Instruction {
    // Such as "ld", "global", "v4" and "f32".
    std::vector<std::string> opcode;
    // Registers, with those in braces written out. A number or a variable's address is a register too.
    std::vector<int> operands;
    // What is added to each address in brackets.
    std::vector<int64_t> offsets;
    int guard = -1;
    bool guard_is_negated = false;
    Flow flow = Flow::PLAIN;
    uint32_t target = 0;
    Action action;
    std::string text;
};

// Gives an instruction its flow and its action.
void decode(Instruction&);

// The registers that every program has first.
enum Special { THREAD, BLOCK, THREADS, SPECIALS };

// A module with one kernel, which calls no function.
struct Program {
    std::string name;
    size_t argument_bytes = 0;
    unsigned most_threads = 0;
    std::vector<Instruction> code;
    // What each register holds at first.
    std::vector<uint64_t> first_values;
    std::map<std::string, int> outermost_registers;
    std::vector<Variable> variables;
    std::deque<std::vector<unsigned char>> globals;

    explicit Program(const std::string& text);
};

void run_grid(const Program&, const void* argument, unsigned blocks, unsigned threads, unsigned shared_bytes,
              bool in_reverse);

// The fusion that was written into a kernel, for running beside that kernel's C++ source.
class Epilogue {
public:
    explicit Epilogue(const std::string& module);
    // Makes `run_epilogue` go here while `kernel` runs.
    void serve(const void* argument, const std::function<void()>& kernel) const;

private:
    Program program;
};

// The allocation that has this address, as its start and its size. The driver has this.
std::pair<uintptr_t, size_t> allocation_at(uintptr_t address);

}  // namespace ptx
