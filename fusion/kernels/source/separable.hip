// Separable blocks, on floats.
#include "kernel.h"
#include "generated.h"
#include "float_tiles.h"
#include "separable.h"

KERNEL separable(const Arguments a) { separate(a); }
