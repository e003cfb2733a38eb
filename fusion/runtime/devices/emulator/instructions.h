// The instructions of a whole wave, lane by lane, from the vendors' manuals.
// l is the lane, e an element of an operand and r one of the accumulator.
#pragma once
#include <cstring>
#include <type_traits>

#include "machine.h"

struct Cell { int row, column; };

struct Half {
    unsigned short bits;
    operator float() const { return fuse_widened[bits]; }
};

// Sums are spelled as vectors, since the compiler finds slow ones by itself.
template <class T> using Four [[gnu::vector_size(16)]] = T;
template <class T> Four<T> four_at(const T* first) { return Four<T>{first[0], first[1], first[2], first[3]}; }

// D = A B + C over DEPTH terms. An operand's cell is (row of A or column of B, term).
template <int LANES, int A_SIZE, int B_SIZE, int C_SIZE, class A = Half, class B = A, class ACell, class BCell, class CCell>
void multiply(const Operands* lanes, ACell a_cell, BCell b_cell, CCell c_cell) {
    using Sum = std::conditional_t<std::is_integral_v<A>, int, float>;
    constexpr int DEPTH = LANES * A_SIZE / 16 / (A_SIZE == 16 && B_SIZE == 16 ? 2 : 1);  // gfx11 has each twice
    constexpr int COLUMNS = LANES * C_SIZE / 16;
    Sum a[16][DEPTH] = {}, b[DEPTH][COLUMNS] = {}, product[16][COLUMNS];
    for (int l = 0; l < LANES; ++l) {
        for (int e = 0; e < A_SIZE; ++e) a[a_cell(l, e).row][a_cell(l, e).column] = static_cast<const A*>(lanes[l].a)[e];
        for (int e = 0; e < B_SIZE; ++e) b[b_cell(l, e).column][b_cell(l, e).row] = static_cast<const B*>(lanes[l].b)[e];
    }
    for (int row = 0; row < 16; ++row) {
        Four<Sum> sums[COLUMNS / 4] = {};
        for (int k = 0; k < DEPTH; ++k)
            for (int i = 0; i < COLUMNS / 4; ++i) sums[i] += a[row][k] * four_at(&b[k][4 * i]);
        std::memcpy(product[row], sums, sizeof sums);
    }
    for (int l = 0; l < LANES; ++l)
        for (int r = 0; r < C_SIZE; ++r) static_cast<Sum*>(lanes[l].c)[r] += product[c_cell(l, r).row][c_cell(l, r).column];
}

template <class T> const char* wmma_gfx11(const Operands* lanes) {
    for (int l = 0; l < 16; ++l)
        if (std::memcmp(lanes[l].a, lanes[l + 16].a, 16 * sizeof(T)) || std::memcmp(lanes[l].b, lanes[l + 16].b, 16 * sizeof(T)))
            return "WMMA on gfx11 needs lanes 16-31 to repeat the operands of lanes 0-15";
    const auto operand = [](int l, int e) { return Cell{l % 16, e}; };
    multiply<32, 16, 16, 8, T>(lanes, operand, operand, [](int l, int r) { return Cell{2 * r + l / 16, l % 16}; });
    return nullptr;
}

template <class T> void wmma_gfx12(const Operands* lanes) {
    const auto operand = [](int l, int e) {
        return Cell{l % 16, sizeof(T) == 1 ? 8 * (l / 16) + e : 8 * (e / 4) + 4 * (l / 16) + e % 4};
    };
    multiply<32, 8, 8, 8, T>(lanes, operand, operand, [](int l, int r) { return Cell{8 * (l / 16) + r, l % 16}; });
}

template <class T, int SIZE> void mfma(const Operands* lanes) {
    const auto operand = [](int l, int e) { return Cell{l % 16, SIZE * (l / 16) + e}; };
    multiply<64, SIZE, SIZE, 4, T>(lanes, operand, operand, [](int l, int r) { return Cell{4 * (l / 16) + r, l % 16}; });
}

// Lane 16k + i holds the one term k of A's row i, and of B's column i.
inline void mfma_fp32(const Operands* lanes) {
    float a[64], b[64];
    for (int l = 0; l < 64; ++l)
        a[l] = *static_cast<const float*>(lanes[l].a), b[l] = *static_cast<const float*>(lanes[l].b);
    for (int l = 0; l < 64; ++l) {
        Four<float> sums = four_at(static_cast<float*>(lanes[l].c));
        for (int k = 0; k < 4; ++k) sums += four_at(&a[16 * k + 4 * (l / 16)]) * b[16 * k + l % 16];
        std::memcpy(lanes[l].c, &sums, sizeof sums);
    }
}

// A register holds W neighbouring terms.
template <class A, class B> void mma(const Operands* lanes) {
    constexpr int W = 4 / sizeof(A);
    multiply<32, 4 * W, 2 * W, 4, A, B>(
        lanes, [](int l, int e) { return Cell{l / 4 + 8 * (e / W % 2), W * (l % 4) + e % W + 4 * W * (e / (2 * W))}; },
        [](int l, int e) { return Cell{l / 4, W * (l % 4) + e % W + 4 * W * (e / W)}; },
        [](int l, int r) { return Cell{l / 4 + 8 * (r / 2), 2 * (l % 4) + r % 2}; });
}

// Each lane's `c` becomes the `a` of the lane that `source` names, given its own index and its `b`.
template <class Source> void exchange(const Operands* lanes, int wave_size, Source source) {
    for (int l = 0; l < wave_size; ++l) {
        const unsigned from = source(l, *static_cast<const unsigned*>(lanes[l].b)) % wave_size;
        *static_cast<unsigned*>(lanes[l].c) = *static_cast<const unsigned*>(lanes[from].a);
    }
}

// Returns what is wrong, or null.
inline const char* execute(Instruction instruction, const Operands* lanes, int wave_size) {
    const bool is_any_size = instruction == Instruction::SWIZZLE || instruction == Instruction::PERMUTE ||
                             instruction == Instruction::VOTE;
    const bool is_mfma = instruction == Instruction::MFMA || instruction == Instruction::MFMA_FP32 ||
                         instruction == Instruction::MFMA_I8 || instruction == Instruction::MFMA_I8_DEEP;
    if (!is_any_size && wave_size != (is_mfma ? 64 : 32)) return "the instruction is not for this wave size";
    switch (instruction) {
    case Instruction::WMMA_GFX11: return wmma_gfx11<Half>(lanes);
    case Instruction::WMMA_GFX11_I8: return wmma_gfx11<signed char>(lanes);
    case Instruction::WMMA_GFX12: wmma_gfx12<Half>(lanes); break;
    case Instruction::WMMA_GFX12_I8: wmma_gfx12<signed char>(lanes); break;
    case Instruction::MFMA: mfma<Half, 4>(lanes); break;
    case Instruction::MFMA_I8: mfma<signed char, 4>(lanes); break;
    case Instruction::MFMA_I8_DEEP: mfma<signed char, 8>(lanes); break;
    case Instruction::MFMA_FP32: mfma_fp32(lanes); break;
    case Instruction::MMA: mma<Half, Half>(lanes); break;
    case Instruction::MMA_I8: mma<signed char, signed char>(lanes); break;
    case Instruction::MMA_U8: mma<unsigned char, signed char>(lanes); break;
    case Instruction::LDMATRIX:
        // Lanes 8r to 8r+7 point at the rows of matrix r, and each row is dealt to four lanes.
        for (int l = 0; l < 32; ++l)
            for (int r = 0; r < 4; ++r)
                static_cast<unsigned*>(lanes[l].c)[r] = static_cast<const unsigned*>(lanes[8 * r + l / 4].a)[l % 4];
        break;
    case Instruction::LDMATRIX_TRANS:
        // The same of each matrix's transpose: a lane gets one column of two rows.
        for (int l = 0; l < 32; ++l)
            for (int r = 0; r < 4; ++r)
                for (int e = 0; e < 2; ++e)
                    std::memcpy(static_cast<char*>(lanes[l].c) + 4 * r + 2 * e,
                                static_cast<const char*>(lanes[8 * r + 2 * (l % 4) + e].a) + 2 * (l / 4), 2);
        break;
    case Instruction::SWIZZLE:
        // Within each 32 lanes, by three masks of 5 bits: and, or, exclusive or.
        if (*static_cast<const unsigned*>(lanes[0].b) >> 15) return "only ds_swizzle's mode of masks is modelled";
        exchange(lanes, wave_size, [](int l, unsigned masks) {
            return (l & 32) | (((l & masks) | masks >> 5) ^ masks >> 10) & 31;
        });
        break;
    case Instruction::PERMUTE: exchange(lanes, wave_size, [](int, unsigned address) { return address / 4; }); break;
    case Instruction::BUTTERFLY: exchange(lanes, wave_size, [](int l, unsigned mask) { return l ^ mask; }); break;
    case Instruction::VOTE: {
        unsigned any = 0;
        for (int l = 0; l < wave_size; ++l) any |= *static_cast<const unsigned*>(lanes[l].a);
        for (int l = 0; l < wave_size; ++l) *static_cast<unsigned*>(lanes[l].c) = any;
        break;
    }
    }
    return nullptr;
}
