// Separable blocks, on 8-bit integers. Each layer is requantized as it would be by itself.
#include "arithmetic.h"
#include "quantize.h"
#include "walk.h"
#include "generated.h"
#include "integer_tiles.h"
#include "separable.h"

KERNEL integer_separable(const Arguments a) { separate(a); }
