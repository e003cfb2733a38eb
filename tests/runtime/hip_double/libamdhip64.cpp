// As much of the HIP runtime as the `hip` device calls. GPU memory is the host's, and a launch goes to a
// function that the tests install. Every handle, pointer and range is checked.
//
// With `lazy` set, a stream does its work only when something waits for it, which is as late as a GPU may.
// It has no stream capture, which any thread can spoil, and which on ROCm leaves the stream dead.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

enum Status {
    SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONFIGURATION = 9, NO_DEVICE = 100,
    INVALID_DEVICE = 101, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600, ILLEGAL_ADDRESS = 700,
};

// The tests write the first part, and read the counts.
struct Bench {
    char chips[4][64];  // a GPU for each, up to the first that is empty
    int integrated;     // a bit for each GPU
    int multiprocessors, lazy;
    size_t memory_bytes;
    int (*load)(const void* image, int* program);
    int (*find)(int program, const char* name);
    int (*run)(int program, const unsigned* grid_and_block, const void* arguments, size_t bytes,
               const uintptr_t* regions, size_t region_count);
    size_t used_bytes, live_objects, uploaded_bytes, downloaded_bytes, graph_launches;
    size_t pinned_bytes, pinned_limit, pageable_copies, mallocs, forks;
    int fault;  // of a kernel: it stays
} double_bench;

namespace {

using Work = std::function<void()>;

struct Object { virtual ~Object() = default; };
struct Node { Work work; size_t depth, followers; };
struct Graph : Object { std::deque<Node> nodes; };
struct Executable : Object { std::vector<Node> nodes; };
struct Module : Object { int program; };
struct Stream : Object {
    std::deque<Work> queue;
    size_t done = 0;
};
struct Event : Object {
    std::shared_ptr<Stream> stream;
    size_t position = 0;
};

Bench& bench = double_bench;
std::recursive_mutex lock;
std::map<void*, std::shared_ptr<Object>> objects;
std::map<uintptr_t, size_t> allocations, pinned;
uintptr_t last_handle = 0x1000;  // never reused, so that a stale one is always caught
const auto null_stream = std::make_shared<Stream>();

#define ENTER const std::lock_guard<std::recursive_mutex> hold(lock)
#define FIND(Type, name, handle) ENTER; const auto name = find<Type>(handle); if (!name) return INVALID_HANDLE

template <class T> std::shared_ptr<T> find(void* handle) {
    if constexpr (std::is_same_v<T, Stream>) if (!handle) return null_stream;
    return objects.count(handle) ? std::dynamic_pointer_cast<T>(objects[handle]) : nullptr;
}

void count_objects() { bench.live_objects = objects.size() + allocations.size() + pinned.size(); }

int create(void** handle, std::shared_ptr<Object> object) {
    ENTER;
    objects[*handle = reinterpret_cast<void*>(last_handle += 16)] = object;
    return count_objects(), SUCCESS;
}

template <class T> int destroy(void* handle) {
    FIND(T, object, handle);
    if (!objects.erase(handle)) return INVALID_HANDLE;
    return count_objects(), SUCCESS;
}

void run_until(Stream& stream, size_t position) {
    while (stream.done < position && !stream.queue.empty()) {
        const Work work = stream.queue.front();
        stream.queue.pop_front();
        ++stream.done;
        work();
    }
}

int finish(Stream& stream) { return run_until(stream, SIZE_MAX), bench.fault; }

template <class Visit> void for_each_stream(Visit visit) {
    visit(*null_stream);
    for (auto [handle, object] : std::map(objects))
        if (auto stream = find<Stream>(handle)) visit(*stream);
}

int enqueue(Stream& stream, Work work) {
    stream.queue.push_back(work);
    if (!bench.lazy) run_until(stream, SIZE_MAX);
    return SUCCESS;
}

bool is_in(const std::map<uintptr_t, size_t>& blocks, const void* pointer, size_t bytes) {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    auto block = blocks.upper_bound(address);
    return block != blocks.begin() && (--block, address + bytes <= block->first + block->second);
}

bool on_gpu(const void* pointer, size_t bytes) { return is_in(allocations, pointer, bytes); }

int copy(void* to, bool to_gpu, const void* from, bool from_gpu, size_t bytes, void* handle) {
    FIND(Stream, stream, handle);
    if (on_gpu(to, bytes) != to_gpu || on_gpu(from, bytes) != from_gpu) return INVALID_VALUE;
    bench.uploaded_bytes += from_gpu ? 0 : bytes;
    bench.downloaded_bytes += to_gpu ? 0 : bytes;
    bench.pageable_copies += to_gpu != from_gpu && !is_in(pinned, to_gpu ? from : to, bytes);
    return enqueue(*stream, [=] {
        if (on_gpu(to, bytes) != to_gpu || on_gpu(from, bytes) != from_gpu) bench.fault = ILLEGAL_ADDRESS;
        else std::memcpy(to, from, bytes);
    });
}

void run_kernel(void* function, std::vector<unsigned> shape, std::string arguments) {
    std::vector<uintptr_t> regions;
    for (auto [start, bytes] : allocations) regions.insert(regions.end(), {start, start + bytes});
    const auto module = find<Module>(function);
    if (!module || bench.run(module->program, shape.data(), arguments.data(), arguments.size(), regions.data(), allocations.size()))
        bench.fault = ILLEGAL_ADDRESS;
}

struct Dim3 { unsigned x, y, z; };
struct KernelParameters { Dim3 block; void** extra; void* function; Dim3 grid; void** parameters; unsigned dynamic_lds; };

int prepare_launch(const KernelParameters& p, Work& work) {
    if (!find<Module>(p.function)) return INVALID_HANDLE;
    const auto is = [&](int index, uintptr_t marker) { return reinterpret_cast<uintptr_t>(p.extra[index]) == marker; };
    if (p.parameters || !p.extra || !is(0, 1) || !is(2, 2) || !is(4, 3) || p.dynamic_lds > 65536) return INVALID_VALUE;
    const auto [x, y, z] = p.grid;
    const uint64_t threads = p.block.x * p.block.y * p.block.z;
    if (!x || !y || !z || !threads || threads > 1024 || uint64_t{x} * p.block.x > UINT32_MAX) return INVALID_CONFIGURATION;
    const std::string arguments(static_cast<char*>(p.extra[1]), *static_cast<size_t*>(p.extra[3]));
    work = [=] { run_kernel(p.function, {p.grid.x, p.grid.y, p.grid.z, p.block.x, p.block.y, p.block.z}, arguments); };
    return SUCCESS;
}

int gpu_count() { return std::find_if(bench.chips, bench.chips + 4, [](char* chip) { return !*chip; }) - bench.chips; }

}  // namespace

extern "C" {

int hipGetDeviceCount(int* count) { return (*count = gpu_count()) ? SUCCESS : NO_DEVICE; }
int hipSetDevice(int index) { return index >= 0 && index < gpu_count() ? SUCCESS : INVALID_DEVICE; }
int hipGetLastError() { return SUCCESS; }

int hipGetDevicePropertiesR0600(char* properties, int index) {
    constexpr int BYTES = 1472, MULTIPROCESSOR_COUNT = 388, INTEGRATED = 396, GCN_ARCH_NAME = 1160;
    if (const int status = hipSetDevice(index)) return status;
    std::memset(properties, 0, BYTES);
    std::strcpy(properties, "A double of a Radeon");
    std::strcpy(properties + GCN_ARCH_NAME, bench.chips[index]);
    std::memcpy(properties + MULTIPROCESSOR_COUNT, &bench.multiprocessors, sizeof(int));
    properties[INTEGRATED] = bench.integrated >> index & 1;
    return SUCCESS;
}

int hipMemGetInfo(size_t* free, size_t* total) { return *free = (*total = bench.memory_bytes) - bench.used_bytes, SUCCESS; }

int hipMalloc(void** address, size_t bytes) {
    ENTER;
    *address = nullptr;
    if (!bytes) return SUCCESS;
    if (bench.used_bytes + bytes > bench.memory_bytes || posix_memalign(address, 256, bytes)) return OUT_OF_MEMORY;
    std::memset(*address, 0xff, bytes);
    allocations[reinterpret_cast<uintptr_t>(*address)] = bytes;
    bench.used_bytes += bytes;
    ++bench.mallocs;
    return count_objects(), SUCCESS;
}

int hipFree(void* address) {
    ENTER;
    const auto block = allocations.find(reinterpret_cast<uintptr_t>(address));
    if (block == allocations.end()) return address ? INVALID_VALUE : SUCCESS;
    for_each_stream([](Stream& stream) { run_until(stream, SIZE_MAX); });
    std::memset(address, 0xff, block->second);
    std::free(address);
    bench.used_bytes -= block->second;
    allocations.erase(block);
    return count_objects(), SUCCESS;
}

int hipHostMalloc(void** address, size_t bytes, unsigned) {
    ENTER;
    if (bench.pinned_bytes + bytes > bench.pinned_limit || posix_memalign(address, 4096, bytes)) return OUT_OF_MEMORY;
    bench.pinned_bytes += pinned[reinterpret_cast<uintptr_t>(*address)] = bytes;
    return count_objects(), SUCCESS;
}

int hipHostGetFlags(unsigned* flags, void* address) {
    ENTER;
    return *flags = 0, is_in(pinned, address, 1) ? SUCCESS : INVALID_VALUE;
}

// It waits for nothing, so a copy that is still queued gets wrong bytes.
int hipHostFree(void* address) {
    ENTER;
    const auto block = pinned.extract(reinterpret_cast<uintptr_t>(address));
    if (!block) return INVALID_VALUE;
    std::memset(address, 0xff, block.mapped());
    std::free(address);
    bench.pinned_bytes -= block.mapped();
    return count_objects(), SUCCESS;
}

int hipStreamCreateWithFlags(void** stream, unsigned) { return create(stream, std::make_shared<Stream>()); }
int hipStreamSynchronize(void* handle) { FIND(Stream, stream, handle); return finish(*stream); }
int hipStreamQuery(void* handle) { FIND(Stream, stream, handle); return stream->queue.empty() ? bench.fault : NOT_READY; }
int hipStreamDestroy(void* stream) { return hipStreamSynchronize(stream), destroy<Stream>(stream); }
int hipDeviceSynchronize() { ENTER; return for_each_stream(finish), bench.fault; }

int hipMemcpyHtoDAsync(void* to, void* from, size_t bytes, void* stream) { return copy(to, true, from, false, bytes, stream); }
int hipMemcpyDtoHAsync(void* to, void* from, size_t bytes, void* stream) { return copy(to, false, from, true, bytes, stream); }
int hipMemcpyDtoDAsync(void* to, void* from, size_t bytes, void* stream) { return copy(to, true, from, true, bytes, stream); }

int hipMemcpy(void* to, void* from, size_t bytes, int) {
    ENTER;
    const int status = copy(to, on_gpu(to, 1), from, on_gpu(from, 1), bytes, nullptr);
    return status ? status : finish(*null_stream);
}

int hipEventCreateWithFlags(void** event, unsigned) { return create(event, std::make_shared<Event>()); }
int hipEventDestroy(void* event) { return destroy<Event>(event); }

int hipEventRecord(void* event_handle, void* stream_handle) {
    FIND(Event, event, event_handle);
    const auto stream = find<Stream>(stream_handle);
    if (!stream) return INVALID_HANDLE;
    event->stream = stream;
    event->position = stream->done + stream->queue.size();
    return SUCCESS;
}

int hipEventSynchronize(void* handle) {
    FIND(Event, event, handle);
    if (event->stream) run_until(*event->stream, event->position);
    return bench.fault;
}

// A millisecond for each piece of work between the two.
int hipEventElapsedTime(float* milliseconds, void* start_handle, void* stop_handle) {
    FIND(Event, start, start_handle);
    const auto stop = find<Event>(stop_handle);
    if (!stop || !start->stream || !stop->stream) return INVALID_HANDLE;
    return *milliseconds = stop->position - start->position, SUCCESS;
}

int hipStreamWaitEvent(void* stream_handle, void* event_handle, unsigned) {
    FIND(Stream, stream, stream_handle);
    const auto event = find<Event>(event_handle);
    if (!event) return INVALID_HANDLE;
    return enqueue(*stream, [at = *event] { if (at.stream) run_until(*at.stream, at.position); });
}

int hipModuleLoadData(void** handle, const void* image) {
    ENTER;
    const auto module = std::make_shared<Module>();
    const int status = bench.load(image, &module->program);
    return status ? status : create(handle, module);
}

int hipModuleUnload(void* module) { return destroy<Module>(module); }

int hipModuleGetFunction(void** function, void* handle, const char* name) {
    FIND(Module, module, handle);
    return bench.find(module->program, name) ? (*function = handle, SUCCESS) : NOT_FOUND;
}

int hipModuleLaunchKernel(void* function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                          unsigned threads_z, unsigned dynamic_lds, void* handle, void** parameters, void** extra) {
    FIND(Stream, stream, handle);
    Work work;
    const int status = prepare_launch({{threads_x, threads_y, threads_z}, extra, function, {x, y, z}, parameters, dynamic_lds}, work);
    return status ? status : enqueue(*stream, work);
}

int hipGraphCreate(void** graph, unsigned flags) { return flags ? INVALID_VALUE : create(graph, std::make_shared<Graph>()); }

int hipGraphAddKernelNode(Node** added, void* handle, Node* const* after, size_t count, const KernelParameters* parameters) {
    FIND(Graph, graph, handle);
    Node node{};
    for (size_t i = 0; i < count; ++i) {
        if (std::ranges::none_of(graph->nodes, [&](Node& each) { return &each == after[i]; })) return INVALID_VALUE;
        node.depth = std::max(node.depth, after[i]->depth + 1);
        bench.forks += after[i]->followers++ > 0;
    }
    if (const int status = prepare_launch(*parameters, node.work)) return status;
    return *added = &graph->nodes.emplace_back(node), SUCCESS;
}

// Only their dependencies order the nodes: those of one depth run last first.
int hipGraphInstantiateWithFlags(void** handle, void* graph_handle, unsigned long long) {
    FIND(Graph, graph, graph_handle);
    if (bench.used_bytes >= bench.memory_bytes) return OUT_OF_MEMORY;
    const auto executable = std::make_shared<Executable>();
    executable->nodes.assign(graph->nodes.rbegin(), graph->nodes.rend());
    std::ranges::stable_sort(executable->nodes, {}, &Node::depth);
    return create(handle, executable);
}

int hipGraphLaunch(void* handle, void* stream_handle) {
    FIND(Executable, executable, handle);
    const auto stream = find<Stream>(stream_handle);
    if (!stream) return INVALID_HANDLE;
    ++bench.graph_launches;
    return enqueue(*stream, [=] {
        if (!find<Executable>(handle)) bench.fault = ILLEGAL_ADDRESS;
        else for (const Node& node : executable->nodes) node.work();
    });
}

int hipGraphDestroy(void* graph) { return destroy<Graph>(graph); }
int hipGraphExecDestroy(void* executable) { return destroy<Executable>(executable); }
}
