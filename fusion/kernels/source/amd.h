// AMD's side of portable.h.
#pragma once

#if !defined(EMULATED)
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, OCCUPANCY) void

template <class T> struct NativeOf { using type = T; };
template <> struct NativeOf<f16> { using type = _Float16; };
template <class T, int N> using Native = typename NativeOf<T>::type __attribute__((ext_vector_type(N)));

DEVICE float widen(f16 x) { return bit_cast<_Float16>(x); }
DEVICE f16 narrow(float x) { return bit_cast<f16>(static_cast<_Float16>(x)); }
DEVICE Pack<f16, 2> narrow(float x, float y) { return {{narrow(x), narrow(y)}}; }
DEVICE float quick_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float quick_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
// Comparisons, since the packed maximum would swallow a NaN.
DEVICE Pack<f16, 2> pair_maxima(Pack<f16, 2> first, Pack<f16, 2> second) {
    const auto x = bit_cast<Native<f16, 2>>(first), y = bit_cast<Native<f16, 2>>(second);
    return bit_cast<Pack<f16, 2>>(y > x || y != y ? y : x);
}
DEVICE Pack<f16, 2> pair_products(Pack<f16, 2> x, Pack<f16, 2> y) {
    return bit_cast<Pack<f16, 2>>(bit_cast<Native<f16, 2>>(x) * bit_cast<Native<f16, 2>>(y));
}
// Each wave waits for its own stores. On CDNA 2 and later a barrier does not, nor does another wave's atomic.
DEVICE void publish_stores() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent"); }
DEVICE int count_arrival(int* counter) {
    return __hip_atomic_fetch_add(counter, 1, __ATOMIC_ACQ_REL, __HIP_MEMORY_SCOPE_AGENT);
}
// For a word that other blocks raise too, and that the last to arrive takes and leaves at zero.
DEVICE void raise_to(int* word, int least) {
    __hip_atomic_fetch_max(word, least, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
DEVICE int take(int* word) { return __hip_atomic_exchange(word, 0, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
// It never becomes a part of an FMA.
DEVICE float rounded_product(float a, float b) {
#pragma clang fp contract(off)
    return a * b;
}
// It takes a NaN for `low`.
DEVICE float saturate(float x, float low, float high) { return __builtin_amdgcn_fmed3f(x, low, high); }
DEVICE float float_of(int x) { return x; }
// Of factors that fit 24 bits. Left to itself, the compiler takes two instructions or a slow one.
DEVICE int add_short_product(int sum, int a, int b) {
    asm("v_mad_i32_i24 %0, %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
// With no dot product. It is assembly since the compiler would unpack all operands first, and spill them.
template <bool A_IS_SIGNED> DEVICE int add_byte_products(int sum, unsigned a, unsigned b) {
    static_assert(A_IS_SIGNED);
    int first, second;
#if defined(__GFX9__) || defined(__GFX10__)
#define PRODUCT(to, byte) "v_mul_i32_i24_sdwa " to ", sext(%3), sext(%4) src0_sel:BYTE_" byte " src1_sel:BYTE_" byte "\n"
#define TWO_BYTES(i, j) PRODUCT("%1", #i) PRODUCT("%2", #j) "v_add3_u32 %0, %0, %1, %2\n"
#else
#define BYTE(i) "v_bfe_i32 %1, %3, 8 * " #i ", 8\n v_bfe_i32 %2, %4, 8 * " #i ", 8\n v_mad_i32_i24 %0, %1, %2, %0\n"
#define TWO_BYTES(i, j) BYTE(i) BYTE(j)
#endif
    asm(TWO_BYTES(0, 1) TWO_BYTES(2, 3) : "+&v"(sum), "=&v"(first), "=&v"(second) : "v"(a), "v"(b));
    return sum;
}
// Has `x` computed by here. The compiler would put off a whole window's sums, and spill their inputs.
template <class T> DEVICE void settle(T& x) { asm volatile("" : "+v"(x)); }
// Hides how `x` came about. Of x + n * pitch, with n the same in all lanes, the compiler would make one slow product.
DEVICE int opaque(int x) {
    asm("" : "+v"(x));
    return x;
}
// For a number that is the same in all lanes. The scalar unit then works with it.
DEVICE int uniform(int x) { return __builtin_amdgcn_readfirstlane(x); }
DEVICE bool any_lane(bool holds) { return __builtin_amdgcn_uicmp(holds, 0, 33 /* not equal */); }
// No instruction is scheduled across this.
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }
template <class T> DEVICE T load_unchanging(const T* address) { return *address; }
// It names the memory, or the compiler may lose track of that and take the slower, flat store.
template <class T> DEVICE void store_where(bool is_wanted, void* address, T words) {
    if (!is_wanted) return;
    if constexpr (sizeof words == 4) *(__attribute__((address_space(1))) unsigned*)address = words[0];
    else *(__attribute__((address_space(1))) T*)address = words;
}

DEVICE char* lds_start() {
    __shared__ Words<16> lds[LDS_BYTES / 16 + (LDS_BYTES == 0)];
    return reinterpret_cast<char*>(lds);
}
DEVICE void await_lds() {
#if defined(__GFX12__)
    asm volatile("s_wait_dscnt 0" ::: "memory");
#else
    asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
#endif
}

// By LLVM's names, since clang has had built-ins for them only since ROCm 6.4.
#define BUFFER_LOAD(BYTES, type) \
    __device__ Words<BYTES> buffer_load_##BYTES(Words<16> descriptor, int offset, int scalar_offset, int policy) \
        __asm("llvm.amdgcn.raw.buffer.load." type);
BUFFER_LOAD(16, "v4i32") BUFFER_LOAD(8, "v2i32") BUFFER_LOAD(2, "i16") BUFFER_LOAD(1, "i8")
__device__ unsigned buffer_load_4(Words<16>, int, int, int) __asm("llvm.amdgcn.raw.buffer.load.i32");

template <int BYTES> DEVICE auto buffer_load(Words<16> descriptor, unsigned offset) {
    if constexpr (BYTES == 16) return buffer_load_16(descriptor, offset, 0, 0);
    else if constexpr (BYTES == 8) return buffer_load_8(descriptor, offset, 0, 0);
    else if constexpr (BYTES == 4) return buffer_load_4(descriptor, offset, 0, 0);
    else if constexpr (BYTES == 2) return buffer_load_2(descriptor, offset, 0, 0);
    else return buffer_load_1(descriptor, offset, 0, 0);
}
#endif

// Comparisons, since fmaxf and fminf would swallow a NaN.
DEVICE float at_least(float x, float low) { return x < low ? low : x; }
DEVICE float at_most(float x, float high) { return x > high ? high : x; }

// RDNA 3 and 4 issue two FMAs at once only if their operands lie in different banks of registers.
constexpr bool FMAS_ISSUE_IN_PAIRS = WAVE_SIZE == 32;

// Of four of quantize.h's levels.
template <bool ARE_SIGNED, class Level> DEVICE unsigned four_bytes(const Level* levels) {
    const auto pair = [&](int i) { return __builtin_amdgcn_perm(levels[i + 1].in_low_bits(), levels[i].in_low_bits(), 0x0400); };
    return __builtin_amdgcn_perm(pair(2), pair(0), 0x05040100);
}

// Orders the block's accesses to LDS, and no others. On RDNA, `barrier` also empties the first cache.
DEVICE void lds_barrier() {
#if BUFFER_FLAGS
    await_lds();
    __builtin_amdgcn_s_barrier();
    asm volatile("" ::: "memory");
#else
    __syncthreads();  // the plain path does nothing unusual
#endif
}

// These cross the LDS's switch, and touch none of its memory. The second reads the lane `lane_index() ^ DISTANCE`.
DEVICE unsigned read_lane(unsigned word, int lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, word); }
template <int DISTANCE> DEVICE unsigned swap_lanes(unsigned word) {
    if constexpr (DISTANCE < 32) return __builtin_amdgcn_ds_swizzle(word, DISTANCE << 10 | 31);
    else return read_lane(word, threadIdx.x % WAVE_SIZE ^ DISTANCE);
}

// A load whose result is zeros unless `is_present`. It takes no branch, which would make each load wait
// for the one before. `start` must lie in the tensor; `offset` may be anything when not present.
template <class T, int N> class LoadOrZero {
    using Payload = Words<N * sizeof(T)>;
    Payload words;
#if BUFFER_FLAGS
    // Every tensor of this variant is shorter, so the range check turns an offset past it into zeros.
    static constexpr unsigned RANGE = 1u << 31, SIZE = sizeof(T);

public:
    template <class Buffer> DEVICE void start(Buffer source, int start, int offset, bool is_present) {
        const auto base = reinterpret_cast<unsigned long long>(source.data);
        const Words<16> descriptor = {unsigned(base), unsigned(base >> 32), RANGE, BUFFER_FLAGS};
        words = bit_cast<Payload>(buffer_load<sizeof words>(descriptor, start * SIZE + (is_present ? offset * SIZE : RANGE)));
    }
    DEVICE Payload result() const { return words; }
#else
    int present;

public:
    template <class Buffer> DEVICE void start(Buffer source, int start, int offset, bool is_present) {
        words = bit_cast<Payload>(source.template load<N>(is_present ? start + offset : 0));
        present = is_present;
    }
    DEVICE Payload result() const {
        Payload arrived = words;
        if (!present) arrived = Payload{};
        return arrived;
    }
#endif
};

// A copy from global memory to LDS, in two halves so that the block computes while it is under way.
// Here it travels through registers.
constexpr bool COPIES_NEED_REGISTERS = true;

template <class T, int N, bool READ_AGAIN> struct TileCopy {
    LoadOrZero<T, N> load;

    template <class Buffer> DEVICE void start(void*, Buffer source, int start, int offset, bool is_present) {
        load.start(source, start, offset, is_present);
    }
    DEVICE void finish(void* destination) const { *static_cast<Words<N * sizeof(T)>*>(destination) = load.result(); }
    DEVICE auto arrived(const void*) const { return load.result(); }
};

DEVICE void commit_copies() {}
template <int NEWEST> DEVICE void await_copies_except() {}
