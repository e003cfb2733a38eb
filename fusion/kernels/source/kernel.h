// What every kernel is written with: typed buffers, division by multiplication, and the
// functions that formulas call.
#pragma once
#include "portable.h"

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

template <bool FIRST, class A, class B> struct EitherOf { using type = A; };
template <class A, class B> struct EitherOf<false, A, B> { using type = B; };
template <bool FIRST, class A, class B> using Either = typename EitherOf<FIRST, A, B>::type;

template <class T> DEVICE constexpr T greater(T a, T b) { return b > a ? b : a; }

template <class Element> using SumOf = Either<sizeof(Element) == 1, int, float>;

template <class To, class From> DEVICE To convert(From x) {
    if constexpr (SAME<To, From>) return x;
    else if constexpr (SAME<From, f16>) return static_cast<To>(widen(x));
    else if constexpr (SAME<To, f16>) return narrow(static_cast<float>(x));
    else return static_cast<To>(x);
}

template <class To, class From, int N> DEVICE Pack<To, N> convert(const Pack<From, N>& from) {
    if constexpr (SAME<To, f16> && SAME<From, float> && N % 2 == 0) {
        Pack<Pack<f16, 2>, N / 2> pairs;
        UNROLL for (int i = 0; i < N / 2; ++i) pairs[i] = narrow(from[2 * i], from[2 * i + 1]);
        return bit_cast<Pack<f16, N>>(pairs);
    } else {
        Pack<To, N> to;
        UNROLL for (int i = 0; i < N; ++i) to[i] = convert<To>(from[i]);
        return to;
    }
}

template <class T, int N> DEVICE void add_to(T* sums, const Pack<T, N>& addends) {
    UNROLL for (int i = 0; i < N; ++i) sums[i] += addends[i];
}

// Under 2 GiB an offset in bytes fits one register, which AMD's loads and stores add to a scalar base.
template <class T> DEVICE T* element_at(T* data, int index) {
    if constexpr (!BUFFER_FLAGS) return data + index;
    else return (T*)((const char*)data + index * unsigned(sizeof(T)));
}

// Global memory is reached only through these two, so the emulator can check every access.
// A pack must be aligned to its size, or to 16 bytes. An absent buffer is false.
template <class T> struct Input {
    const T* data;

    DEVICE explicit operator bool() const { return data != nullptr; }
    template <int N> DEVICE const T* address(int index, bool will_be_read = true) const {
        if (will_be_read) CHECK_ACCESS(data, element_at(data, index), N * sizeof(T));
        return element_at(data, index);
    }
    template <int N> DEVICE Pack<T, N> load(int index) const {
        constexpr int BYTES = lesser<int>(N * sizeof(T), 16), PIECES = N * sizeof(T) / BYTES;
        const auto* first = reinterpret_cast<const Words<BYTES>*>(address<N>(index));
        Pack<Words<BYTES>, PIECES> pieces;
        UNROLL for (int i = 0; i < PIECES; ++i) pieces[i] = load_unchanging(first + i);
        return bit_cast<Pack<T, N>>(pieces);
    }
    template <int N> DEVICE Pack<float, N> read(int index) const { return convert<float>(load<N>(index)); }
    DEVICE T operator[](int index) const { return load<1>(index)[0]; }
};

template <class T> struct Output {
    T* data;

    DEVICE explicit operator bool() const { return data != nullptr; }
    template <int N> DEVICE Words<N * sizeof(T)>& words(int index) const {
        CHECK_ACCESS(data, element_at(data, index), N * sizeof(T));
        return *reinterpret_cast<Words<N * sizeof(T)>*>(element_at(data, index));
    }
    template <int N> DEVICE Pack<T, N> load(int index) const { return bit_cast<Pack<T, N>>(words<N>(index)); }
    template <class From, int N> DEVICE void store(int index, const Pack<From, N>& values) const {
        words<N>(index) = bit_cast<Words<N * sizeof(T)>>(convert<T>(values));
    }
    template <class From, int N> DEVICE void store_if(bool is_wanted, int index, const Pack<From, N>& values) const {
        if constexpr (N * sizeof(T) < 2 || N * sizeof(T) > 16) {  // No one instruction has a condition and this size.
            if (is_wanted) store(index, values);
        } else {
            if (is_wanted) CHECK_ACCESS(data, element_at(data, index), N * sizeof(T));
            store_where(is_wanted, element_at(data, index), bit_cast<Words<N * sizeof(T)>>(convert<T>(values)));
        }
    }
    template <class From> DEVICE void store(int index, From value) const { store(index, Pack<From, 1>{{value}}); }
};

template <int N, class T> DEVICE Pack<T, N> load_or_zero(Input<T> source, int index, bool is_present) {
    LoadOrZero<T, N> load;
    load.start(source, 0, index, is_present);
    return bit_cast<Pack<T, N>>(load.result());
}

// True in the last of `blocks` blocks to get here, which then sees what the others stored before.
// The counter starts at zero and is left so. `flag` is in LDS.
DEVICE bool arrives_last(Output<int> counters, int index, int blocks, int& flag) {
    publish_stores();
    barrier();
    if (thread_index() == 0) {
        int* counter = reinterpret_cast<int*>(&counters.words<1>(index));
        flag = count_arrival(counter) == blocks - 1;
        if (flag) *counter = 0;
    }
    barrier();
    return flag;
}

// Divides numbers from 0 to 2^31 - 1. GPUs have no integer division; Python works out the multiplier.
struct Divisor {
    int value;
    unsigned multiplier, shift;
};
struct Division { int quotient, remainder; };

DEVICE Division divide(int number, const Divisor& by) {
    const int quotient = (__umulhi(number, by.multiplier) + number) >> by.shift;
    return {quotient, number - quotient * by.value};
}

// Backwards from `last`, unless that is 0. A launch then starts on what the one before has just left in the cache.
DEVICE int block_in_order(int last) { return last ? last - block_index() : block_index(); }

DEVICE bool inside(int index, int length) { return static_cast<unsigned>(index) < static_cast<unsigned>(length); }

// Each passes a NaN on.
DEVICE float relu(float x) { return at_least(x, 0.0f); }
DEVICE float leaky_relu(float x, float slope) { return x < 0.0f ? x * slope : x; }
DEVICE float clip(float x, float low, float high) { return at_most(at_least(x, low), high); }
DEVICE float sigmoid(float x) { return quick_reciprocal(1.0f + quick_exp2(x * -1.4426950408889634f)); }
// For a result in float16, where erff would take as long as a shallow layer's products. The polynomial is a
// minimax fit to log2 of the normal distribution's tail; the result is within 1e-6.
DEVICE float quick_gelu(float x) {
    const float t = fminf(fabsf(x), 16.0f);
    const float cubic = ((-0.000502737f * t + 0.00729997363f) * t - 0.0523868464f) * t - 0.459368974f;
    return relu(x) - t * quick_exp2((cubic * t - 1.15107f) * t - 1.0f);
}
DEVICE float quick_gelu_tanh(float x) { return x * sigmoid((0.0713548163f * x * x + 1.59576912f) * x); }
DEVICE float softplus(float x) { return relu(x) + log1pf(expf(-fabsf(x))); }
DEVICE float elu(float x, float alpha) { return x < 0.0f ? alpha * expm1f(x) : x; }
