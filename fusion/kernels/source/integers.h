// What a layer of integers does around its dot products: how it takes its input, and the generated
// chain of elementwise operators that its sums go through. Each layer's is a struct, and the last one's is `Ending`.
//
// x's levels are of type Level. They are Stored so, or as floats that are quantized as they are read.
#pragma once
#include "place.h"
#include "range.h"

constexpr bool QUANTIZES_INPUT = SAME<Stored, float>;

struct alignas(8) Epilogue {
    Output<Result> y;
    Output<int> sums;  // if given, it takes the sums in the place of y: that is how a GPU is checked
    Input<float> x_scale;
    Input<Level> x_zero;  // or else `known_x_zero`
    Input<Weight> weight_zeros;
    Input<int> bias, weight_sums;  // if x_zero is known, the first has taken in the second
    Input<char> operands[8];  // of the types that the generated code names
    Range range;
    int known_x_zero;
    int is_scrambled;  // the same for sums that stay within a kernel: a hash of each stands for its result
    int padding;  // terms at the end of the depth that are 0 in both x and the weights
    int y_pitch, pitches[8];
    float parameters[64];
};

struct Quantizer {
    float boost, scale, reciprocal, zero;

    DEVICE Rounded<Level> operator()(float x) const { return quantize<Level>(x * boost, scale, reciprocal, zero); }
};

DEVICE int x_zero_of(const Epilogue& e) { return e.x_zero ? e.x_zero[0] : e.known_x_zero; }

struct Levels {
    Input<Stored> x;
    int zero;
    Quantizer quantizer{};

    DEVICE Levels(Input<Stored> x, const Epilogue& e) : x(x), zero(x_zero_of(e)) {
        if constexpr (QUANTIZES_INPUT) {
            const float boost = e.x_scale[0] < 0x1p-60f ? 0x1p64f : 1.0f;  // so that the scale has a reciprocal
            const float scale = e.x_scale[0] * boost;
            quantizer = {boost, scale, 1.0f / scale, static_cast<float>(zero)};
        }
    }
};

// N of x on their way from memory. Floats take several loads.
template <int N> class StoredLoad {
    static constexpr int VECTOR = lesser<int>(N, 16 / sizeof(Stored));
    LoadOrZero<Stored, VECTOR> loads[N / VECTOR];

public:
    DEVICE void start(Input<Stored> x, int start, int offset, bool is_present) {
        UNROLL for (int i = 0; i < N / VECTOR; ++i) loads[i].start(x, start, offset + i * VECTOR, is_present);
    }
    DEVICE Pack<Stored, N> result() const {
        Pack<Words<VECTOR * sizeof(Stored)>, N / VECTOR> words;
        UNROLL for (int i = 0; i < N / VECTOR; ++i) words[i] = loads[i].result();
        return bit_cast<Pack<Stored, N>>(words);
    }
};

template <int N> DEVICE Pack<int, N> packed(const int* sums) {
    Pack<int, N> own;
    UNROLL for (int i = 0; i < N; ++i) own[i] = sums[i];
    return own;
}

template <class T> DEVICE Input<T> operand(const Epilogue& e, int index) {
    return {reinterpret_cast<const T*>(e.operands[index].data)};
}

// What a chain reads at one place. The first is the sums, and the one at GIVEN is in registers too.
template <class Form, int N, int GIVEN = 0, class Given = bool> struct OperandsAt {
    const Epilogue& e;
    Place at;
    Pack<int, N> sums;
    Given given;

    template <class T, int INDEX> DEVICE Pack<T, N> get() const {
        const Input<T> data = operand<T>(e, INDEX);
        if constexpr (INDEX == 0) return sums;
        else if constexpr (INDEX == GIVEN) return given;
        else if constexpr (Form::PER_ELEMENT >> INDEX & 1) return data.template load<N>(at.index(e.pitches[INDEX]));
        else if constexpr (Form::PER_CHANNEL >> INDEX & 1) return data.template load<N>(at.channel);
        else return repeated<T, N>(data[0]);
    }
};

// As in epilogue.h, for a layer of a block. Levels come out yet to be rounded.
template <class Form, int N> class Finisher {
    using Own = typename Form::Result;
    const Epilogue& e;
    int channel;

public:
    DEVICE Finisher(const Epilogue& e, int channel) : e(e), channel(channel) {}

    template <class Use> DEVICE void apply(Use use) const {
        if (e.is_scrambled)
            use([](const int* sums, Place = {}) {
                Pack<Own, N> y;
                UNROLL for (int i = 0; i < N; ++i) y[i] = convert<Own>(static_cast<signed char>(sums[i] * 2654435761u >> 24));
                return y;
            });
        else
            use([&](const int* sums, Place at = {}) INLINED {
                at.channel = channel;
                return Form::template compute<N>(OperandsAt<Form, N>{e, at, packed<N>(sums)}, e.parameters);
            });
    }
};

template <int N> DEVICE void finish_and_store(const Epilogue& e, Place at, const int* sums, bool is_real) {
    Finisher<Ending, N>(e, at.channel).apply([&](auto finished) INLINED {
        e.y.store_if(is_real, at.index(e.y_pitch), settled(finished(sums, at)));
    });
}

// Takes a thread's sums through the chain, N at each of its PLACES. The operand EARLY waits in registers.
template <int N, int PLACES> class Tail {
    using Addends = Pack<Early, N>;
    const Epilogue& e;
    Words<sizeof(Addends)> early[EARLY ? PLACES : 1];

    // Left to itself, AMD's compiler unpacks bytes as they arrive, into four times the registers.
    DEVICE Addends held(Place at) const {
        if constexpr (!EARLY) {
            return {};
        } else if constexpr (sizeof(Addends) < 4) {
            return bit_cast<Addends>(early[at.ordinal]);
        } else {
            auto words = bit_cast<Pack<int, sizeof(Addends) / 4>>(early[at.ordinal]);
            UNROLL for (int& word : words.items) word = opaque(word);
            return bit_cast<Addends>(words);
        }
    }

public:
    Reach reach;

    DEVICE explicit Tail(const Epilogue& e) : e(e) {}

    DEVICE void hold(Place at, const Addends& addends) { early[at.ordinal] = bit_cast<Words<sizeof(Addends)>>(addends); }

    // A residual of bytes takes few registers, so it loads while the products are made.
    template <class EachPlace> DEVICE void load_early(EachPlace each_place) {
        if (EARLY && !e.sums)
            each_place([&](int*, Place at, bool) {
                hold(at, operand<Early>(e, EARLY).template load<N>(at.index(e.pitches[EARLY])));
            });
    }

    // `each_place(visit)` calls `visit(sums, place, is_real)`. What IS_COMPUTED early counts in a check too.
    template <bool IS_COMPUTED = false, class EachPlace> DEVICE void finish(EachPlace each_place) {
        if (e.sums) {
            each_place([&](int* sums, Place at, bool is_real) {
                if constexpr (IS_COMPUTED) add_to(sums, convert<int>(held(at)));
                if (is_real) e.sums.store(at.index(e.y_pitch), packed<N>(sums));
            });
            return;
        }
        each_place([&](int* sums, Place at, bool is_real) INLINED {
            const OperandsAt<Ending, N, EARLY, Addends> operands = {e, at, packed<N>(sums), held(at)};
            const auto y = settled(Ending::compute<N>(operands, e.parameters));
            if (!is_real) return;
            e.y.store(at.index(e.y_pitch), y);
            if constexpr (FINDS_RANGE) UNROLL for (int i = 0; i < N; ++i) reach.cover(y[i]);
        });
    }
};
