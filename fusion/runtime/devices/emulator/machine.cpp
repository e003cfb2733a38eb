// Runs a grid on one host thread. Each GPU thread is a coroutine that runs until its next barrier or instruction
// of the whole wave. A wave runs as far ahead of the others as barriers allow, first to last in even blocks and
// last to first in odd ones, so a missing barrier gives wrong numbers and not a rare race.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "buffers.h"
#include "instructions.h"

struct Region { const char *start, *end; };

struct Launch {
    void (*kernel)(const void* arguments);
    const void* arguments;
    const Region* regions;
    unsigned region_count, blocks_x, blocks_y, threads, wave_size, lds_bytes;
    int generation;  // AMD's. It is not built into kernels, so that chips share them.
};

Position fuse_position;
float fuse_widened[65536];

namespace {

constexpr size_t STACK_BYTES = 256 * 1024, LDS_MARGIN = 4096;
constexpr unsigned char POISON = 0xff;  // a NaN in every floating-point type

enum class State { READY, AT_BARRIER, AT_INSTRUCTION, DONE };

struct Copy {
    void* destination;
    const void* source;
    int bytes, present, group;
};

// GCC's own jumps are several times as quick as the library's. Clang lacks them on some hosts.
#if defined(__clang__)
using Context = jmp_buf;
#define SAVE _setjmp
#define RESTORE _longjmp
#else
using Context = void* [5];
#define SAVE __builtin_setjmp
#define RESTORE __builtin_longjmp
#endif

// Opaque, so that GCC takes it that any memory may change before a saved context goes on.
[[noreturn, gnu::noipa]] void jump_to(Context context) { RESTORE(context, 1); }

struct Thread {
    Context context;
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    State state;
    Instruction instruction;
    Operands operands;
    std::deque<Copy> copies;
    int committed_groups;
};

std::mutex machine_lock;
std::vector<std::unique_ptr<Thread>> threads;
const Launch* launch;
Thread* running;
Context scheduler;
char fault[256];

void suspend(State state) {
    running->state = state;
    if (!SAVE(running->context)) jump_to(scheduler);
}

void resume(unsigned index) {
    running = threads[index].get();
    fuse_position.thread.x = index;
    if (!SAVE(scheduler)) jump_to(running->context);
}

void run_kernels_forever() {
    for (;;) {
        suspend(State::DONE);
        launch->kernel(launch->arguments);
    }
}

// ucontext only sets up the stack: its own switch makes a system call each time.
void add_thread() {
    running = threads.emplace_back(new Thread).get();
    ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = running->stack.get();
    // Staggered, or the tops of all stacks would fall in the same sets of the host's cache.
    start.uc_stack.ss_size = STACK_BYTES - threads.size() % 64 * 320;
    makecontext(&start, run_kernels_forever, 0);
    if (!SAVE(scheduler)) setcontext(&start);
}

bool fail(const char* what) {
    std::snprintf(
        fault, sizeof fault, "%s, in thread %u of block %u", what, fuse_position.thread.x, fuse_position.block.x);
    return false;
}

[[noreturn]] void abandon(const char* what) {
    fail(what);
    jump_to(scheduler);
}

bool run_wave_to_barrier(unsigned first) {
    for (;;) {
        Operands lanes[64];
        unsigned waiting = 0;
        for (unsigned lane = 0; lane < launch->wave_size; ++lane) {
            Thread& thread = *threads[first + lane];
            if (thread.state == State::DONE) continue;
            resume(first + lane);
            if (*fault) return false;
            if (thread.state == State::AT_INSTRUCTION) lanes[waiting++] = thread.operands;
        }
        if (waiting == 0) return true;
        if (waiting < launch->wave_size) return fail("only some lanes of a wave reached an instruction that needs them all");
        if (const char* what = execute(threads[first]->instruction, lanes, waiting)) return fail(what);
    }
}

bool run_block() {
    for (unsigned i = 0; i < launch->threads; ++i) {
        threads[i]->state = State::READY;
        threads[i]->copies.clear();
        threads[i]->committed_groups = 0;
    }
    const unsigned waves = launch->threads / launch->wave_size;
    for (;;) {
        for (unsigned turn = 0; turn < waves; ++turn) {
            const unsigned wave = fuse_position.block.x % 2 ? waves - 1 - turn : turn;
            if (!run_wave_to_barrier(wave * launch->wave_size)) return false;
        }
        unsigned done = 0;
        for (unsigned i = 0; i < launch->threads; ++i) done += threads[i]->state == State::DONE;
        if (done == launch->threads) return true;
        if (done) return fail("only some threads of a block reached a barrier");
    }
}

bool run_grid() {
    if (launch->threads % launch->wave_size) return fail("the block is not made of whole waves");
    while (threads.size() < launch->threads) add_thread();
    const std::vector<unsigned char> margin(LDS_MARGIN, POISON);
    std::vector<char> lds(launch->lds_bytes + 2 * LDS_MARGIN, POISON);
    fuse_position.lds = lds.data() + LDS_MARGIN;
    for (unsigned y = 0; y < launch->blocks_y; ++y)
        for (unsigned x = 0; x < launch->blocks_x; ++x) {
            fuse_position.block = {x, y};
            std::memset(fuse_position.lds, POISON, launch->lds_bytes);
            if (!run_block()) return false;
        }
    for (const char* side : {lds.data(), fuse_position.lds + launch->lds_bytes})
        if (std::memcmp(side, margin.data(), LDS_MARGIN)) return fail("a store went outside the LDS");
    return true;
}

[[maybe_unused]] const bool widened_is_filled = [] {
    for (unsigned bits = 0; bits < 65536; ++bits) {
        const int exponent = bits >> 10 & 31, fraction = bits & 1023;
        const float finite = exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
        const float magnitude = exponent < 31 ? finite : fraction ? NAN : INFINITY;
        fuse_widened[bits] = bits >> 15 ? -magnitude : magnitude;
    }
    return true;
}();

}  // namespace

// Rounds to the nearest half, ties to even.
unsigned short fuse_narrow(float value) {
    const unsigned sign = std::signbit(value) << 15;
    const float magnitude = std::fabs(value);
    if (std::isnan(value)) return sign | 0x7e00;
    if (magnitude >= 65520.0f) return sign | 0x7c00;
    if (magnitude < 0x1p-14f) return sign | static_cast<unsigned>(std::nearbyint(magnitude * 0x1p24f));
    const auto bits = __builtin_bit_cast(unsigned, magnitude) - ((127u - 15) << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

void fuse_check_access(const void* buffer, const void* address, unsigned long bytes) {
    const char* first = static_cast<const char*>(address);
    const bool aligned = reinterpret_cast<uintptr_t>(address) % (bytes < 16 ? bytes : 16) == 0;
    for (const Region* region = launch->regions; aligned && region < launch->regions + launch->region_count; ++region)
        if (region->start <= buffer && buffer < region->end && region->start <= first && first + bytes <= region->end)
            return;
    char what[128];
    std::snprintf(what, sizeof what, "an access of %lu bytes at offset %td is %s", bytes,
                  first - static_cast<const char*>(buffer), aligned ? "outside its buffer" : "misaligned");
    abandon(what);
}

void fuse_buffer_load(void* result, int bytes, const void* words, unsigned offset) {
    const int generation = launch->generation;
    const Descriptor& descriptor = *static_cast<const Descriptor*>(words);
    if (const char* what = fault_of(descriptor, generation)) abandon(what);
    const bool is_out = is_out_of_range(descriptor, generation, offset);
    if (is_out != is_out_of_range(descriptor, generation, offset + (bytes - 1ul)))
        abandon("a buffer load straddles the end of its range, where generations differ");
    if (!is_out) fuse_check_access(descriptor.base(), descriptor.base() + offset, bytes);
    is_out ? std::memset(result, 0, bytes) : std::memcpy(result, descriptor.base() + offset, bytes);
}

void fuse_barrier() { suspend(State::AT_BARRIER); }

void fuse_execute(Instruction instruction, Operands operands) {
    running->instruction = instruction;
    running->operands = operands;
    suspend(State::AT_INSTRUCTION);
}

// The destination is spoilt at once and filled as late as the hardware may fill it.
void fuse_copy_later(void* destination, const void* source, int bytes, int present) {
    std::memset(destination, POISON, bytes);
    running->copies.push_back({destination, source, bytes, present, running->committed_groups});
}

void fuse_commit_copies() { ++running->committed_groups; }

void fuse_await_copies(int pending) {
    for (auto& copies = running->copies; !copies.empty(); copies.pop_front()) {
        const Copy& copy = copies.front();
        if (copy.group >= running->committed_groups - pending) break;
        std::memset(copy.destination, 0, copy.bytes);
        std::memcpy(copy.destination, copy.source, copy.present);
    }
}

// Returns what went wrong, or null.
extern "C" const char* fuse_launch(const Launch* request) {
    const std::lock_guard<std::mutex> hold(machine_lock);
    launch = request;
    *fault = 0;
    if (run_grid()) return nullptr;
    threads.clear();  // some are stopped in the middle of the kernel
    thread_local char own_fault[sizeof fault];  // the caller reads it after the lock is given up
    return std::strcpy(own_fault, fault);
}
