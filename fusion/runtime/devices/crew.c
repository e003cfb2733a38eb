/* Threads that share one copy, chunk by chunk. In Python they would spend most of it waiting for its lock. */

#define _GNU_SOURCE
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { CHUNK_BYTES = 1 << 16, MAX_CHUNKS = 1 << 10, LINE_BYTES = 64, MAX_HELPERS = 11 };

/* The job's members change only while no chunk is unclaimed or under way. */
struct crew {
    char* to;
    const char* from;
    long nbytes, chunks;
    bool is_for_bus;
    long reached; /* the chunks up to the first that is not done; only the caller's */
    atomic_long unclaimed;
    atomic_int bell;
    atomic_bool is_dismissed, done[MAX_CHUNKS];
    long hired;
    pthread_t helpers[MAX_HELPERS];
};

const long max_job_bytes = (long)CHUNK_BYTES * MAX_CHUNKS;

/* Past the caches: the bus reads lines that a core holds at half its speed. `to` starts a line. */
static void stream(char* to, const char* from, long nbytes) {
    long at = 0;
#ifdef __SSE2__
    for (; at < nbytes / LINE_BYTES * LINE_BYTES; at += sizeof(__m128i))
        _mm_stream_si128((__m128i*)(to + at), _mm_loadu_si128((const __m128i*)(from + at)));
    _mm_sfence();
#endif
    memcpy(to + at, from + at, nbytes - at);
}

static bool copy_a_chunk(struct crew* crew) {
    const long unclaimed = crew->unclaimed--;
    if (unclaimed <= 0) return false;
    const long chunk = crew->chunks - unclaimed, at = chunk * CHUNK_BYTES, rest = crew->nbytes - at;
    const long nbytes = rest < CHUNK_BYTES ? rest : CHUNK_BYTES;
    if (crew->is_for_bus) stream(crew->to + at, crew->from + at, nbytes);
    else memcpy(crew->to + at, crew->from + at, nbytes);
    crew->done[chunk] = true;
    return true;
}

static void wake(struct crew* crew, long helpers) {
    ++crew->bell;
    if (helpers) syscall(SYS_futex, &crew->bell, FUTEX_WAKE_PRIVATE, helpers, NULL);
}

static void* serve(void* given) {
    struct crew* crew = given;
    for (int heard = crew->bell; !crew->is_dismissed; heard = crew->bell) {
        while (copy_a_chunk(crew)) {}
        syscall(SYS_futex, &crew->bell, FUTEX_WAIT_PRIVATE, heard, NULL);
    }
    return NULL;
}

/* As many as are to be had. They take none of the program's signals. */
static void hire(struct crew* crew, long wanted) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (crew->hired < wanted && !pthread_create(&crew->helpers[crew->hired], NULL, serve, crew))
        pthread_setname_np(crew->helpers[crew->hired++], "fuse-copy");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

struct crew* found(void) { return calloc(1, sizeof(struct crew)); }

/* The caller works too, so it never waits for a helper to wake. Returns how many first bytes are there. */
long reach(struct crew* crew, long wanted) {
    for (;;) {
        while (crew->reached < crew->chunks && crew->done[crew->reached]) ++crew->reached;
        if (crew->reached == crew->chunks) return crew->nbytes;
        if (crew->reached * CHUNK_BYTES >= wanted) return crew->reached * CHUNK_BYTES;
        if (!copy_a_chunk(crew)) sched_yield();
    }
}

/* The job before it is done. */
void start(struct crew* crew, char* to, const char* from, long nbytes, long is_for_bus, long helpers) {
    crew->to = to, crew->from = from, crew->nbytes = nbytes, crew->is_for_bus = is_for_bus;
    crew->chunks = (nbytes + CHUNK_BYTES - 1) / CHUNK_BYTES, crew->reached = 0;
    for (long chunk = 0; chunk < crew->chunks; ++chunk)
        atomic_store_explicit(&crew->done[chunk], false, memory_order_relaxed);
    crew->unclaimed = crew->chunks;
    if (helpers > MAX_HELPERS) helpers = MAX_HELPERS;
    if (helpers > crew->hired) hire(crew, helpers);
    wake(crew, helpers);
}

void dismiss(struct crew* crew) {
    crew->is_dismissed = true;
    wake(crew, crew->hired);
    while (crew->hired) pthread_join(crew->helpers[--crew->hired], NULL);
    free(crew);
}
