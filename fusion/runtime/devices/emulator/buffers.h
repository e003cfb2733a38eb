// AMD's untyped buffer loads, from the ISA manuals' chapters on the buffer resource and on range checking.
#pragma once

struct Descriptor {
    unsigned words[4];

    unsigned bits(int first, int count) const { return words[first / 32] >> first % 32 & (~0u >> (32 - count)); }
    const char* base() const { return reinterpret_cast<const char*>(1ul * bits(32, 16) << 32 | words[0]); }
    unsigned stride() const { return bits(48, 14); }
    unsigned records() const { return words[2]; }
};

// What is wrong with it on gfx`generation`, or null. Strides, swizzles and a lane's own index are not modelled.
inline const char* fault_of(const Descriptor& descriptor, int generation) {
    if (descriptor.bits(126, 2)) return "the descriptor is not a buffer's";
    if (descriptor.stride() || descriptor.bits(62, 2) || descriptor.bits(119, 1)) return "the buffer is not a raw one";
    const unsigned format = generation < 10 ? descriptor.bits(111, 4) : descriptor.bits(108, generation == 10 ? 7 : 6);
    if (!format) return "the buffer has no format, and so counts as unbound";
    if (generation == 10 && !descriptor.bits(120, 1)) return "gfx10 needs the resource level set";
    return nullptr;
}

// Whether the byte at `offset` reads as zero. From gfx10 on, the descriptor selects one of four checks.
inline bool is_out_of_range(const Descriptor& descriptor, int generation, unsigned long offset) {
    switch (generation < 10 ? 3 : descriptor.bits(124, 2)) {
    case 0: return descriptor.records() == 0 || offset >= descriptor.stride();
    case 3: return offset >= descriptor.records();
    default: return descriptor.records() == 0;
    }
}
