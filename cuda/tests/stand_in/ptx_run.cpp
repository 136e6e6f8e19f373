// Running a Program: its threads' paths through the code, and their memory.
#include <algorithm>
#include <cstring>
#include <memory>

#include "ptx.h"

namespace ptx {
namespace {

constexpr uint32_t FINISHED = ~0u;
constexpr uint16_t NOBODY = 0xffff, SEVERAL = 0xfffe;

// Who has used a word of shared memory since the last barrier.
struct Users {
    uint32_t barriers = 0;
    uint16_t writer = NOBODY, reader = NOBODY;
};

struct Storage {
    size_t bytes;
    // For a local variable, each thread's follows the last's.
    std::vector<unsigned char> values;
    std::vector<Users> users;
};

}  // namespace

struct Block {
    const Program& program;
    std::vector<Storage> variables;
    unsigned index = 0;
    uint32_t barriers = 0;
    const Instruction* running = nullptr;
    // The allocation that was used last.
    std::pair<uintptr_t, size_t> recent;

    Block(const Program& program, const void* argument, unsigned threads, unsigned shared_bytes) : program(program) {
        for (const Variable& variable : program.variables) {
            const size_t bytes = variable.bytes ? variable.bytes : shared_bytes;
            variables.push_back({bytes, std::vector<unsigned char>(bytes * (variable.space == Space::LOCAL ? threads : 1)), {}});
            if (variable.space == Space::SHARED) variables.back().users.resize(bytes / 4 + 1);
            if (variable.space == Space::PARAM) memcpy(variables.back().values.data(), argument, bytes);
        }
    }

    void start(unsigned block) {
        index = block;
        barriers++;
        for (Storage& storage : variables) {
            if (!storage.users.empty()) std::fill(storage.values.begin(), storage.values.end(), 0xff);
        }
    }

    [[noreturn]] void fail(unsigned thread, const char* what) const {
        die("thread %u of block %u of %s %s: %s", thread, index, program.name.c_str(), what, running->text.c_str());
    }

    bool has_global(uintptr_t address, unsigned bytes, bool writes) {
        auto is_within = [&](uintptr_t start, size_t size) { return address >= start && address + bytes <= start + size; };
        if (is_within(recent.first, recent.second)) return true;
        recent = allocation_at(address);
        auto is_in_table = [&](const auto& table) { return is_within(reinterpret_cast<uintptr_t>(table.data()), table.size()); };
        return is_within(recent.first, recent.second) || (!writes && std::any_of(program.globals.begin(), program.globals.end(), is_in_table));
    }

    void note_use(Users& users, uint16_t thread, bool writes) {
        if (users.barriers != barriers) users = {barriers, NOBODY, NOBODY};
        auto is_other = [&](uint16_t user) { return user != NOBODY && user != thread; };
        if (is_other(users.writer) || (writes && is_other(users.reader))) fail(thread, "races for shared memory");
        if (writes) {
            users.writer = thread;
        } else {
            users.reader = is_other(users.reader) ? SEVERAL : thread;
        }
    }
};

unsigned char* Warp::locate(Space space, uint64_t address, unsigned bytes, unsigned lane, bool writes) {
    const unsigned thread = first_thread + lane;
    if (address & (bytes - 1)) block->fail(thread, "broke an alignment");
    if (space == Space::GLOBAL) {
        if (!block->has_global(address, bytes, writes)) block->fail(thread, "touched memory that is not its own");
        return reinterpret_cast<unsigned char*>(address);
    }
    const uint32_t variable = uint32_t(address) / VARIABLE_STEP - 1, offset = uint32_t(address) % VARIABLE_STEP;
    const auto& declared = block->program.variables;
    if (variable >= declared.size() || declared[variable].space != space || offset + bytes > block->variables[variable].bytes) {
        block->fail(thread, "broke a bound");
    }
    Storage& storage = block->variables[variable];
    if (space == Space::SHARED) {
        for (unsigned word = offset / 4; 4 * word < offset + bytes; word++) block->note_use(storage.users[word], thread, writes);
    }
    return &storage.values[offset + (space == Space::LOCAL ? thread * storage.bytes : 0)];
}

namespace {

void set_up(Warp& warp, Block& block, unsigned threads) {
    warp.block = &block;
    warp.registers.resize(block.program.first_values.size());
    for (size_t index = 0; index < warp.registers.size(); index++) {
        std::fill_n(warp.registers[index].lanes, WARP, index == THREADS ? threads : block.program.first_values[index]);
    }
}

void start(Warp& warp, unsigned first_thread, uint32_t lanes) {
    warp.first_thread = first_thread;
    warp.alive = lanes;
    warp.next.fill(0);
    for (unsigned lane = 0; lane < WARP; lane++) {
        warp.registers[THREAD][lane] = first_thread + lane;
        warp.registers[BLOCK][lane] = warp.block->index;
        if (!warp.copies[lane].empty()) warp.copies[lane].clear();
    }
}

void send(Warp& warp, uint32_t lanes, uint32_t place) {
    for (unsigned lane = 0; lane < WARP; lane++) warp.next[lane] = lanes >> lane & 1 ? place : warp.next[lane];
}

uint32_t guarded(Warp& warp, const Instruction& instruction, uint32_t lanes) {
    if (instruction.guard < 0) return lanes;
    uint32_t set = 0;
    for (unsigned lane = 0; lane < WARP; lane++) set |= uint32_t(warp.registers[instruction.guard][lane] & 1) << lane;
    return lanes & (instruction.guard_is_negated ? ~set : set);
}

// Runs those of `ready` that are furthest behind, until they part, or reach others, or must wait. Returns any that wait.
uint32_t run_earliest(Warp& warp, uint32_t ready) {
    uint32_t place = FINISHED, others = FINISHED, lanes = 0;
    for (unsigned lane = 0; lane < WARP; lane++) {
        if (ready >> lane & 1) place = std::min(place, warp.next[lane]);
    }
    for (unsigned lane = 0; lane < WARP; lane++) {
        if (!(ready >> lane & 1)) continue;
        warp.next[lane] == place ? void(lanes |= 1u << lane) : void(others = std::min(others, warp.next[lane]));
    }
    while (place < others && lanes) {
        const Instruction& instruction = warp.block->program.code.at(place++);
        warp.block->running = &instruction;
        const uint32_t active = guarded(warp, instruction, lanes);
        if (!active) continue;
        if (instruction.flow == Flow::PLAIN) {
            instruction.action(warp, active);
        } else if (instruction.flow == Flow::EXIT) {
            warp.alive &= ~active;
            lanes &= ~active;
        } else if (instruction.flow == Flow::BRANCH && active == lanes) {
            place = instruction.target;
        } else {
            const bool waits = instruction.flow != Flow::BRANCH;
            send(warp, lanes, place);
            send(warp, active, waits ? place - 1 : instruction.target);
            return waits ? active : 0;
        }
    }
    send(warp, lanes, place);
    return 0;
}

// Runs a warp to its end or past the block's next barrier, and says which.
uint32_t run_warp(Warp& warp) {
    for (uint32_t waiting = 0; warp.alive;) {
        if (warp.alive & ~waiting) {
            waiting |= run_earliest(warp, warp.alive & ~waiting);
            continue;
        }
        const uint32_t place = warp.next[0];
        if (waiting != ALL_LANES || std::count(warp.next.begin(), warp.next.end(), place) != WARP) {
            warp.block->fail(warp.first_thread, "waits for lanes of its warp that never come");
        }
        const Instruction& instruction = warp.block->program.code[place];
        warp.next.fill(place + 1);
        if (instruction.flow == Flow::BARRIER) return place;
        warp.block->running = &instruction;
        instruction.action(warp, ALL_LANES);
        waiting = 0;
    }
    return FINISHED;
}

// The calls of `run_epilogue` that are waiting to make up a warp.
struct Batch {
    Warp warp;
    std::vector<int> registers;
    unsigned calls = 0;

    void run() {
        start(warp, 0, (uint64_t(1) << calls) - 1);
        run_warp(warp);
        calls = 0;
    }
}* batch;

const char* const HANDED_OVER[] = {"%position", "%count", "%step", "%result0", "%result1", "%result2", "%result3"};

// The module with the first copy of the epilogue as its kernel's whole body.
std::string only_the_epilogue(const std::string& module) {
    const size_t start = module.find("\t// The epilogue starts."), end = module.find("\t// The epilogue ends.");
    const size_t declarations = module.rfind("\t{\n", start), moves = module.find("\tmov.", declarations);
    std::string text = module.substr(0, module.find("\n{\n") + 1) + module.substr(declarations, moves - declarations);
    for (const std::string name : HANDED_OVER) text += "mov.b32 " + name + ", " + name + ";";
    return text + module.substr(start, end - start) + "ret; }";
}

}  // namespace

void run_grid(const Program& program, const void* argument, unsigned blocks, unsigned threads, unsigned shared_bytes,
              bool in_reverse) {
    Block block(program, argument, threads, shared_bytes);
    // With no barrier each warp runs to its end, so one set of registers serves all.
    auto is_barrier = [](const Instruction& instruction) { return instruction.flow == Flow::BARRIER; };
    const unsigned count = threads / WARP;
    std::vector<Warp> warps(std::any_of(program.code.begin(), program.code.end(), is_barrier) ? count : 1);
    for (Warp& warp : warps) set_up(warp, block, threads);

    for (unsigned done = 0; done < blocks; done++) {
        block.start(in_reverse ? blocks - 1 - done : done);
        uint32_t place = FINISHED;
        for (bool is_first = true; is_first || place != FINISHED; is_first = false, block.barriers++) {
            for (unsigned turn = 0; turn < count; turn++) {
                const unsigned index = in_reverse ? count - 1 - turn : turn;
                Warp& warp = warps[index % warps.size()];
                if (is_first) start(warp, index * WARP, ALL_LANES);
                const uint32_t reached = run_warp(warp);
                if (turn > 0 && reached != place) block.fail(index * WARP, "is not at the barrier that others are at");
                place = reached;
            }
        }
    }
}

Epilogue::Epilogue(const std::string& module) : program(only_the_epilogue(module)) {}

void Epilogue::serve(const void* argument, const std::function<void()>& kernel) const {
    Block block(program, argument, WARP, 0);
    Batch own;
    set_up(own.warp, block, WARP);
    for (const char* name : HANDED_OVER) own.registers.push_back(program.outermost_registers.at(name));
    batch = &own;
    kernel();
    own.run();
    batch = nullptr;
}

}  // namespace ptx

void queue_epilogue(const uint32_t (&operands)[7]) {
    ptx::Batch& batch = *ptx::batch;
    for (unsigned index = 0; index < std::size(operands); index++) {
        batch.warp.registers[batch.registers[index]][batch.calls] = operands[index];
    }
    if (++batch.calls == ptx::WARP) batch.run();
}
