#pragma once
#include "kernel.h"

// Where N neighbouring results belong: `column` in y, Z and the residual, `channel` in the rest.
struct Place {
    int pixel, column, channel;
    int further;  // pixels on from `pixel`, the same in all lanes
    int ordinal;  // among the thread's places

    DEVICE int index(int pitch) const { return opaque(pixel * pitch + column) + further * pitch; }
};
