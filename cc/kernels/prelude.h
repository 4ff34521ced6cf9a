// Everything from outside that the CPU kernels use.
//
// Each isa_*.cc includes this before it widens the compiler's target. Inline functions that the
// linker may share between those files are therefore built for the baseline, and cannot carry
// wide instructions onto a processor that lacks them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <vector>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "cc/kernels/cpu.h"
