// The driver's functions. Work is put off until something waits for it, as late as a card might do it.
//
// Set from the environment:
//   STAND_IN_MEMORY    the bytes of each device
//   STAND_IN_DEVICES   how many devices there are, up to three
//   STAND_IN_VERSION   the driver's CUDA version, as in 12000
//   STAND_IN_REFUSAL   the error with which loading any PTX fails
//   STAND_IN_REPORT    a file to which the counts are added at exit
//   STAND_IN_PTX       a folder in which each module is saved as it was given
//   STAND_IN_INTERPRET 1 to run the hand-written kernels from their PTX too, and not from their sources
//   STAND_IN_SPILLS    1 to grant memory beyond a device's own, as Windows's driver does
//   STAND_IN_CRASH     the number of the launch that crashes, after which every call fails
#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ptx.h"

const Kernel* Kernel::first;

void die(const char* format, ...) {
    va_list values;
    va_start(values, format);
    fputs("stand-in driver: ", stderr), vfprintf(stderr, format, values), fputs("\n", stderr);
    abort();
}

namespace {

enum Code { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NO_BINARY_FOR_GPU = 209, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700 };

size_t setting(const char* name, size_t otherwise) { return getenv(name) ? strtoull(getenv(name), nullptr, 10) : otherwise; }

// The devices differ so that tests reach every kernel, in both orders and against both guards.
struct Context {
    int major, processors;
    bool in_reverse;
    int retained = 0;
    size_t used = 0;
} contexts[] = {{9, 132, false}, {5, 2, true}, {8, 1, true}};

thread_local Context* current;

struct Object {
    Context* context = current;
    virtual ~Object() = default;
};

struct Allocation : Object {
    Guarded memory;
    bool is_on_host;
    Allocation(size_t bytes, bool is_on_host) : memory(bytes, current->in_reverse), is_on_host(is_on_host) {}
};

struct Module : Object {
    std::string text, name;
    size_t argument_bytes = 0;
    unsigned most_threads = 0, pending_launches = 0;
    // It runs from its source, with any epilogue interpreted, or else as a program.
    const Kernel* kernel = nullptr;
    std::unique_ptr<ptx::Epilogue> epilogue;
    std::unique_ptr<ptx::Program> program;

    // The number that follows `key` in the text.
    size_t number_after(const std::string& key) const { return strtoul(&text[text.find(key) + key.size()], nullptr, 10); }
};

struct Stream : Object {
    std::vector<std::function<void()>> pending;
};

// CUDA_KERNEL_NODE_PARAMS. A function's handle is its module's.
struct Description {
    Module* function;
    unsigned grid[3], block[3], shared_bytes;
    void **arguments, **extra;
};

struct Launch {
    Module* function;
    unsigned blocks, threads, shared_bytes;
    std::vector<uint64_t> argument;
};

struct Graph : Object {
    std::vector<Launch> nodes;
    // The nodes that each waits for.
    std::vector<std::vector<size_t>> after;
    // Null unless it is executable.
    Graph* origin = nullptr;
};

struct State {
    std::mutex lock;
    bool is_initialised = false;
    size_t capacity = setting("STAND_IN_MEMORY", size_t(8) << 30);
    // The number of requests for memory that succeed before one fails, if it is not negative.
    long requests_left = -1;
    bool has_crashed = false;
    // The module of the launch with the most blocks so far.
    std::pair<unsigned, std::string> largest;
    std::map<const void*, std::unique_ptr<Object>> objects;
    std::map<std::string, long> counts;

    void count(const std::string& name, long change) {
        const long now = counts[name] += change;
        counts["most " + name] = std::max(counts["most " + name], now);
    }

    ~State() {
        if (!getenv("STAND_IN_REPORT")) return;
        std::ofstream report(getenv("STAND_IN_REPORT"), std::ios::app);
        for (const auto& [name, count] : counts) report << name << ": " << count << "\n";
    }
} state;

#define EXPORT extern "C" __attribute__((visibility("default")))
#define CALL                                    \
    const std::lock_guard held(state.lock);     \
    if (!state.is_initialised) die("%s came before cuInit", __func__)
#define CALL_IN_CONTEXT \
    CALL;               \
    if (!current || !current->retained) die("%s needs a current context", __func__); \
    if (state.has_crashed) return ILLEGAL_ADDRESS

// Whether a request for memory, of which a module and a graph make some too, is the one that was to fail.
bool is_refused() { return state.requests_left >= 0 && state.requests_left-- == 0; }

template <class T> T* keep(T* object, const void* handle = nullptr) {
    state.objects[handle ? handle : object].reset(object);
    state.count("objects", 1);
    return object;
}

template <class T> T& find(const void* handle) {
    const auto found = state.objects.find(handle);
    T* object = found == state.objects.end() ? nullptr : dynamic_cast<T*>(found->second.get());
    if (!object || object->context != current) die("%p is not a live handle of its kind in the current context", handle);
    return *object;
}

void destroy(const void* handle) {
    state.objects.erase(handle);
    state.count("objects", -1);
}

std::map<Stream*, Context*> streams;

void drain(Stream& stream) {
    for (auto& work : stream.pending) work();
    stream.pending.clear();
}

// What a copy on the default stream does.
void wait_for_all_streams() {
    state.counts["waits"]++;
    for (auto [stream, context] : streams) {
        if (context == current) drain(*stream);
    }
}

// With several engines on a device there is no telling whose stream matters, so this holds for one alone.
void require_idle(const char* action) {
    auto is_ours = [](auto entry) { return entry.second == current; };
    if (std::count_if(streams.begin(), streams.end(), is_ours) != 1) return;
    if (!std::find_if(streams.begin(), streams.end(), is_ours)->first->pending.empty()) die("%s while work was pending", action);
}

// The allocation that has all of a range.
Allocation& owner_of(const void* address, size_t bytes) {
    const auto [start, size] = ptx::allocation_at(reinterpret_cast<uintptr_t>(address));
    if (reinterpret_cast<uintptr_t>(address) + bytes > start + size) die("%zu bytes at %p are not within an allocation", bytes, address);
    return find<Allocation>(reinterpret_cast<void*>(start));
}

Code allocate(void** address, size_t bytes, bool is_on_host) {
    if (bytes == 0) return INVALID_VALUE;
    const bool is_full = !is_on_host && bytes > state.capacity - std::min(state.capacity, current->used);
    if (is_refused() || (is_full && !setting("STAND_IN_SPILLS", 0))) return OUT_OF_MEMORY;
    state.counts["allocations"]++;
    auto* allocation = new Allocation(bytes, is_on_host);
    keep(allocation, *address = allocation->memory.start);
    current->used += is_on_host ? 0 : bytes;
    state.count(is_on_host ? "host bytes" : "bytes", bytes);
    return SUCCESS;
}

Code release(void* address, bool is_on_host) {
    const Allocation& allocation = find<Allocation>(address);
    if (allocation.is_on_host != is_on_host) die("memory was freed by the wrong function");
    require_idle("memory was freed");
    current->used -= is_on_host ? 0 : allocation.memory.bytes;
    state.count(is_on_host ? "host bytes" : "bytes", -long(allocation.memory.bytes));
    destroy(address);
    return SUCCESS;
}

Launch checked(const Description& d) {
    const Module& module = find<Module>(d.function);
    const char* name = module.name.c_str();
    if (module.name.empty() || d.extra || !d.arguments) die("a launch has no function, or its arguments in the wrong form");
    const bool is_flat = d.grid[1] == 1 && d.grid[2] == 1 && d.block[1] == 1 && d.block[2] == 1;
    if (!is_flat || d.grid[0] < 1 || d.grid[0] > INT32_MAX || d.block[0] < 1 || d.block[0] > module.most_threads || d.block[0] % 32) {
        die("%s cannot have %u blocks of %u threads", name, d.grid[0], d.block[0]);
    }
    const bool has_static_memory = d.shared_bytes > 0 && module.text.find("\t.shared") != std::string::npos;
    if (d.shared_bytes > (has_static_memory ? 40 : 48) * 1024) die("%s cannot have %u bytes of shared memory", name, d.shared_bytes);
    Launch launch = {d.function, d.grid[0], d.block[0], d.shared_bytes, std::vector<uint64_t>(module.argument_bytes / 8)};
    memcpy(launch.argument.data(), d.arguments[0], module.argument_bytes);
    return launch;
}

void run(const Launch& launch) {
    const Module& module = find<Module>(launch.function);
    const void* argument = launch.argument.data();
    if (module.program) {
        return ptx::run_grid(*module.program, argument, launch.blocks, launch.threads, launch.shared_bytes, current->in_reverse);
    }
    auto from_source = [&] { run_grid(*module.kernel, argument, launch.blocks, launch.threads, launch.shared_bytes, current->in_reverse); };
    module.epilogue ? module.epilogue->serve(argument, from_source) : from_source();
}

void enqueue(Stream* stream, const Launch& launch) {
    static const size_t CRASHING = setting("STAND_IN_CRASH", 0);
    state.counts["kernel " + find<Module>(launch.function).name]++;
    if (launch.blocks > state.largest.first) state.largest = {launch.blocks, find<Module>(launch.function).text};
    const bool crashes = size_t(++state.counts["kernels"]) == CRASHING;
    launch.function->pending_launches++;
    find<Stream>(stream).pending.push_back([=] {
        launch.function->pending_launches--;
        state.has_crashed |= crashes;
        if (!state.has_crashed) run(launch);
    });
}

// Each node goes as early as its edges allow, the latest first, so that a missing edge shows.
void enqueue_node(Stream* stream, const Graph& graph, size_t node, std::vector<bool>& is_queued) {
    if (is_queued[node]) return;
    is_queued[node] = true;
    for (auto earlier = graph.after[node].rbegin(); earlier != graph.after[node].rend(); earlier++) {
        enqueue_node(stream, graph, *earlier, is_queued);
    }
    enqueue(stream, graph.nodes[node]);
}

Code outcome() { return state.has_crashed ? ILLEGAL_ADDRESS : SUCCESS; }

size_t device_count() { return std::min(setting("STAND_IN_DEVICES", 3), std::size(contexts)); }

Context& context_of(int device) {
    if (size_t(device) >= device_count()) die("there is no device %d", device);
    return contexts[device];
}

// A node's handle: its graph's, plus its number from one.
size_t node_index(const char* node, const Graph& graph) {
    const size_t index = node - reinterpret_cast<const char*>(&graph) - 1;
    if (index >= graph.nodes.size()) die("a node is not of its graph");
    return index;
}

}  // namespace

std::pair<uintptr_t, size_t> ptx::allocation_at(uintptr_t address) {
    auto after = state.objects.upper_bound(reinterpret_cast<void*>(address));
    auto* found = after == state.objects.begin() ? nullptr : dynamic_cast<Allocation*>(std::prev(after)->second.get());
    if (!found || found->context != current) return {};
    return {reinterpret_cast<uintptr_t>(found->memory.start), found->memory.bytes};
}

EXPORT void stand_in_set_memory(size_t bytes) {
    const std::lock_guard held(state.lock);
    state.capacity = bytes;
}

// Makes the request for memory after the next `successes` fail, or none if that is negative. Returns how
// many an earlier such setting still had to go, which is negative if its failure has come.
EXPORT long stand_in_fail_after(long successes) {
    const std::lock_guard held(state.lock);
    std::swap(state.requests_left, successes);
    return successes;
}

// The PTX of the launch with the most blocks since the last call that `forgets`.
EXPORT const char* stand_in_largest_kernel(bool forgets) {
    const std::lock_guard held(state.lock);
    if (forgets) state.largest = {};
    return state.largest.second.c_str();
}

EXPORT long stand_in_count(const char* name) {
    const std::lock_guard held(state.lock);
    return state.counts[name];
}

EXPORT Code cuInit(unsigned flags) {
    const std::lock_guard held(state.lock);
    if (flags != 0) return INVALID_VALUE;
    if (device_count() == 0) return NO_DEVICE;
    if (!state.is_initialised) watch_for_crashes();
    state.is_initialised = true;
    return SUCCESS;
}

EXPORT Code cuDriverGetVersion(int* version) { return *version = setting("STAND_IN_VERSION", 12000), SUCCESS; }

EXPORT Code cuGetErrorString(int code, const char** text) {
    *text = code == OUT_OF_MEMORY     ? "out of memory"
            : code == NO_DEVICE       ? "no CUDA-capable device is detected"
            : code == ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
                                      : nullptr;
    return *text ? SUCCESS : INVALID_VALUE;
}

EXPORT Code cuDeviceGetCount(int* count) {
    CALL;
    return *count = device_count(), SUCCESS;
}

EXPORT Code cuDeviceGet(int* device, int ordinal) {
    CALL;
    return context_of(*device = ordinal), SUCCESS;
}

EXPORT Code cuDeviceGetName(char* name, int len, int device) {
    CALL;
    return snprintf(name, len, "test stand-in, not a GPU, as sm_%d0", context_of(device).major), SUCCESS;
}

EXPORT Code cuDeviceGetAttribute(int* value, int attribute, int device) {
    CALL;
    enum { MULTIPROCESSOR_COUNT = 16, UNIFIED_ADDRESSING = 41, COMPUTE_CAPABILITY_MAJOR = 75 };
    switch (attribute) {
    case MULTIPROCESSOR_COUNT: return *value = context_of(device).processors, SUCCESS;
    case UNIFIED_ADDRESSING: return *value = 1, SUCCESS;
    case COMPUTE_CAPABILITY_MAJOR: return *value = context_of(device).major, SUCCESS;
    default: die("attribute %d is not emulated", attribute);
    }
}

EXPORT Code cuDevicePrimaryCtxRetain(Context** context, int device) {
    CALL;
    (*context = &context_of(device))->retained++;
    return state.count("objects", 1), SUCCESS;
}

// A card would free what is left in the context. Here it stays, so that the counts show it.
EXPORT Code cuDevicePrimaryCtxRelease_v2(int device) {
    CALL;
    if (context_of(device).retained-- == 0) die("a context was released too often");
    return state.count("objects", -1), SUCCESS;
}

EXPORT Code cuCtxSetCurrent(Context* context) {
    CALL;
    if (context && !context->retained) die("a released context was made current");
    return current = context, SUCCESS;
}

EXPORT Code cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) {
    CALL_IN_CONTEXT;
    if (flags != 0) die("only streams that take turns with the default stream are emulated");
    streams[*stream = keep(new Stream)] = current;
    return SUCCESS;
}

EXPORT Code cuStreamSynchronize(Stream* stream) {
    CALL_IN_CONTEXT;
    state.counts["waits"]++;
    return drain(find<Stream>(stream)), outcome();
}

EXPORT Code cuStreamDestroy_v2(Stream* stream) {
    CALL_IN_CONTEXT;
    if (!find<Stream>(stream).pending.empty()) die("a stream was destroyed while work was pending");
    streams.erase(stream);
    return destroy(stream), SUCCESS;
}

EXPORT Code cuMemGetInfo_v2(size_t* free, size_t* total) {
    CALL_IN_CONTEXT;
    *total = state.capacity, *free = state.capacity - std::min(state.capacity, current->used);
    return SUCCESS;
}

EXPORT Code cuMemAlloc_v2(void** address, size_t bytes) {
    CALL_IN_CONTEXT;
    return allocate(address, bytes, false);
}

EXPORT Code cuMemAllocHost_v2(void** address, size_t bytes) {
    CALL_IN_CONTEXT;
    return allocate(address, bytes, true);
}

EXPORT Code cuMemFree_v2(void* address) {
    CALL_IN_CONTEXT;
    return release(address, false);
}

EXPORT Code cuMemFreeHost(void* address) {
    CALL_IN_CONTEXT;
    return release(address, true);
}

EXPORT Code cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) {
    CALL_IN_CONTEXT;
    if (owner_of(to, bytes).is_on_host) die("cuMemcpyHtoD was given the host's memory as the device's");
    return wait_for_all_streams(), memcpy(to, from, bytes), outcome();
}

// From pageable memory, which is read at once.
EXPORT Code cuMemcpyHtoDAsync_v2(void* to, const char* from, size_t bytes, Stream* stream) {
    CALL_IN_CONTEXT;
    if (owner_of(to, bytes).is_on_host) die("cuMemcpyHtoDAsync was given the host's memory as the device's");
    auto& pending = find<Stream>(stream).pending;
    // A large copy waits instead of being staged whole.
    if (bytes > 64 * 1024) return wait_for_all_streams(), memcpy(to, from, bytes), outcome();
    return pending.push_back([=, staged = std::string(from, bytes)] { memcpy(to, staged.data(), bytes); }), SUCCESS;
}

EXPORT Code cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes) {
    CALL_IN_CONTEXT;
    if (owner_of(from, bytes).is_on_host) die("cuMemcpyDtoH was given the host's memory as the device's");
    return wait_for_all_streams(), memcpy(to, from, bytes), outcome();
}

EXPORT Code cuMemcpyAsync(char* to, const char* from, size_t bytes, Stream* stream) {
    CALL_IN_CONTEXT;
    if (owner_of(to, bytes).is_on_host & owner_of(from, bytes).is_on_host) die("a copy within the host is not in a stream's order");
    if (to < from + bytes && from < to + bytes) die("a copy overlaps itself");
    return find<Stream>(stream).pending.push_back([=] { memcpy(to, from, bytes); }), SUCCESS;
}

EXPORT int cuModuleLoadDataEx(Module** module, const char* text, unsigned count, const int* options, void** values) {
    CALL_IN_CONTEXT;
    enum { ERROR_LOG_BUFFER = 5, ERROR_LOG_BUFFER_SIZE_BYTES = 6 };
    const char* target = strstr(text, "\n.target sm_");
    if (!target || count != 2 || options[0] != ERROR_LOG_BUFFER || options[1] != ERROR_LOG_BUFFER_SIZE_BYTES) {
        die("a module must be PTX, with a log for its errors");
    }
    if (getenv("STAND_IN_REFUSAL")) {
        snprintf(static_cast<char*>(values[0]), reinterpret_cast<size_t>(values[1]), "ptxas fatal: refused on request");
        return setting("STAND_IN_REFUSAL", 0);
    }
    if (atoi(target + strlen("\n.target sm_")) > 10 * current->major) return NO_BINARY_FOR_GPU;
    if (is_refused()) return OUT_OF_MEMORY;
    (*module = keep(new Module))->text = text;
    state.counts["modules loaded"]++;
    return state.count("modules", 1), SUCCESS;
}

EXPORT Code cuModuleGetFunction(Module** function, Module* handle, const char* name) {
    CALL_IN_CONTEXT;
    Module& module = find<Module>(handle);
    const std::string& text = module.text;
    if (text.find(".entry " + std::string(name) + "(") == std::string::npos) return NOT_FOUND;
    if (!module.name.empty()) die("only one function of a module is emulated");
    module.name = name;
    module.argument_bytes = module.number_after(module.name + "_param_0[");
    module.most_threads = module.number_after(".maxntid ");
    if (module.argument_bytes > 4096) die("the argument of %s has %zu bytes", name, module.argument_bytes);
    if (getenv("STAND_IN_PTX")) {
        const std::string hash = std::to_string(std::hash<std::string>()(text));
        std::ofstream(std::string(getenv("STAND_IN_PTX")) + "/" + name + "-" + hash + ".ptx") << text;
    }

    const Kernel* kernel = setting("STAND_IN_INTERPRET", 0) ? nullptr : Kernel::first;
    while (kernel && strcmp(kernel->name, name)) kernel = kernel->next;
    module.kernel = kernel;
    if (!kernel) {
        module.program = std::make_unique<ptx::Program>(text);
    } else if (text.find("// The epilogue starts.") != std::string::npos) {
        module.epilogue = std::make_unique<ptx::Epilogue>(text);
    } else if (kernel->argument_bytes != module.argument_bytes) {
        die("the PTX and the source of %s disagree on the size of its argument", name);
    }
    return *function = handle, SUCCESS;
}

EXPORT Code cuModuleUnload(Module* module) {
    CALL_IN_CONTEXT;
    if (find<Module>(module).pending_launches) die("%s was unloaded while it was pending", module->name.c_str());
    destroy(&find<Module>(module));
    return state.count("modules", -1), SUCCESS;
}

EXPORT Code cuLaunchKernel(Module* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                           unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* stream, void** arguments,
                           void** extra) {
    CALL_IN_CONTEXT;
    state.counts["launches"]++;
    enqueue(stream, checked({function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, arguments, extra}));
    return SUCCESS;
}

EXPORT Code cuGraphCreate(Graph** graph, unsigned flags) {
    CALL_IN_CONTEXT;
    if (flags != 0) return INVALID_VALUE;
    if (is_refused()) return OUT_OF_MEMORY;
    return *graph = keep(new Graph), SUCCESS;
}

EXPORT Code cuGraphAddKernelNode(char** node, Graph* graph, char* const* after, size_t count, const Description* launch) {
    CALL_IN_CONTEXT;
    auto& nodes = find<Graph>(graph).nodes;
    std::vector<size_t> earlier;
    for (size_t edge = 0; edge < count; edge++) earlier.push_back(node_index(after[edge], *graph));
    std::sort(earlier.begin(), earlier.end());
    if (graph->origin || std::adjacent_find(earlier.begin(), earlier.end()) != earlier.end()) return INVALID_VALUE;
    if (!nodes.empty() && (earlier.empty() || earlier.back() + 1 < nodes.size())) state.counts["nodes beside the last"]++;
    graph->after.push_back(earlier);
    nodes.push_back(checked(*launch));
    return *node = reinterpret_cast<char*>(graph) + nodes.size(), SUCCESS;
}

EXPORT Code cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long flags) {
    CALL_IN_CONTEXT;
    if (flags != 0 || find<Graph>(graph).origin) return INVALID_VALUE;
    if (is_refused()) return OUT_OF_MEMORY;
    state.counts["graphs built"]++;
    (*executable = keep(new Graph(*graph)))->origin = graph;
    return SUCCESS;
}

EXPORT Code cuGraphExecKernelNodeSetParams(Graph* executable, const char* node, const Description* launch) {
    CALL_IN_CONTEXT;
    const size_t index = node_index(node, find<Graph>(find<Graph>(executable).origin));
    state.counts["nodes updated"]++;
    return executable->nodes[index] = checked(*launch), SUCCESS;
}

EXPORT Code cuGraphLaunch(Graph* executable, Stream* stream) {
    CALL_IN_CONTEXT;
    if (!find<Graph>(executable).origin) return INVALID_VALUE;
    state.counts["graph launches"]++;
    std::vector<bool> is_queued(executable->nodes.size());
    for (size_t node = is_queued.size(); node-- > 0;) enqueue_node(stream, *executable, node, is_queued);
    return SUCCESS;
}

EXPORT Code cuGraphExecDestroy(Graph* executable) {
    CALL_IN_CONTEXT;
    if (!find<Graph>(executable).origin) die("a graph was destroyed as an executable one");
    return destroy(executable), SUCCESS;
}

EXPORT Code cuGraphDestroy(Graph* graph) {
    CALL_IN_CONTEXT;
    if (find<Graph>(graph).origin) die("an executable graph was destroyed as a plain one");
    return destroy(graph), SUCCESS;
}
