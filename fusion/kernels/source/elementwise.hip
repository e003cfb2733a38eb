// A chain of elementwise operators over tensors of any layout, which may broadcast.
#include "arithmetic.h"
#include "quantize.h"
#include "walk.h"
// Defines Result, VECTOR, and `compute<N>`, which gets each operand and applies the formula.
#include "generated.h"

struct alignas(8) Operand {
    Input<char> data;  // of the type that the generated code names
    int is_one_load;
    int step;  // from one element of a vector to the next
    int strides[8];
};

template <int N> struct OperandsAt {
    const Operand* operands;
    const Coordinates& at;

    template <class T, int INDEX> DEVICE Pack<T, N> get() const {
        const Operand& operand = operands[INDEX];
        const Input<T> data = {reinterpret_cast<const T*>(operand.data.data)};
        const int first = at.offset(operand.strides);
        if (N == 1 || operand.is_one_load) return data.template load<N>(first);
        Pack<T, N> values;
        UNROLL for (int i = 0; i < N; ++i) values[i] = data[first + i * operand.step];
        return values;
    }
};

struct Arguments {
    Output<Result> y;
    Operand operands[8];
    Axes axes;
    int items, is_wide;
    int y_strides[8];
    float parameters[64];
};

KERNEL elementwise(const Arguments a) {
    if (grid_index() >= a.items) return;
    const Coordinates at(grid_index(), a.axes);
    if (a.is_wide) a.y.store(at.offset(a.y_strides), compute<VECTOR>(OperandsAt<VECTOR>{a.operands, at}, a.parameters));
    else a.y.store(at.offset(a.y_strides), compute<1>(OperandsAt<1>{a.operands, at}, a.parameters));
}
