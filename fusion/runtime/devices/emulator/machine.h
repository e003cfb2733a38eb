// What a kernel that was built for the host and the machine that runs it say to each other.
#pragma once

enum class Instruction {
    WMMA_GFX11, WMMA_GFX12, MFMA, MFMA_FP32, MMA,
    WMMA_GFX11_I8, WMMA_GFX12_I8, MFMA_I8, MFMA_I8_DEEP, MMA_I8, MMA_U8,
    LDMATRIX, LDMATRIX_TRANS, SWIZZLE, PERMUTE, BUTTERFLY, VOTE
};

// One lane's registers for an instruction of the whole wave. The result replaces `c`.
struct Operands {
    const void *a, *b;
    void* c;
};

struct Index { unsigned x, y; };

extern "C" {
struct Position {
    Index thread, block;
    char* lds;
};
extern Position fuse_position;  // of the thread that is running
extern float fuse_widened[65536];

unsigned short fuse_narrow(float value);
void fuse_check_access(const void* buffer, const void* address, unsigned long bytes);
void fuse_buffer_load(void* result, int bytes, const void* descriptor, unsigned offset);
void fuse_barrier();
void fuse_execute(Instruction instruction, Operands operands);
void fuse_copy_later(void* destination, const void* source, int bytes, int present);
void fuse_commit_copies();
void fuse_await_copies(int pending);
}
