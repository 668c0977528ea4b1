// Enough of CUDA to run a generated kernel on the host, with a fibre for each thread of a block.
// A thread runs until its next barrier, so a kernel that lacks one reads values that aren't there yet.
// It includes no system header, which keeps a build short.

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static
#define assert(condition) (failed |= !(condition))

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Extent { unsigned x, y; };
extern "C" {
extern Extent threadIdx, blockIdx, gridDim;
extern int failed;
void __syncthreads();
unsigned long long exchange(unsigned long long bits, int gap);
}

template <class T> T __shfl_xor_sync(unsigned, T value, int gap) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = exchange(bits, gap);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }

#define BOTH(name) \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
namespace on_host {
BOTH(exp) BOTH(expm1) BOTH(log) BOTH(log1p) BOTH(tanh) BOTH(erf) BOTH(sin) BOTH(cos) BOTH(sqrt)
BOTH(floor) BOTH(ceil) BOTH(trunc) BOTH(rint) BOTH(fabs)
inline float pow(float x, float y) { return __builtin_powf(x, y); }
inline double pow(double x, double y) { return __builtin_pow(x, y); }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float copysign(float x, float y) { return __builtin_copysignf(x, y); }
inline float __expf(float x) { return exp(x); }
}
using namespace on_host;

// On the GPU each of these is one instruction.
inline float round_to_bfloat16(float x) {
  unsigned bits = __float_as_int(x);
  return x != x ? __builtin_nanf("") : __int_as_float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

#include "tiles.cuh"

inline float fast_divide(float a, float b) { return a / b; }
inline float fast_exp2(float x) { return __builtin_exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline void widen_pair(float* to, bfloat16 low, bfloat16 high) { to[0] = widen(low), to[1] = widen(high); }
inline void fma_pair(bfloat16* to, bfloat16 a0, bfloat16 a1, bfloat16 b0, bfloat16 b1, bfloat16 c0, bfloat16 c1) {
  to[0] = to_bfloat16(fma(widen(a0), widen(b0), widen(c0)));
  to[1] = to_bfloat16(fma(widen(a1), widen(b1), widen(c1)));
}
inline float widen(float16 x) { return __builtin_bit_cast(_Float16, x); }
inline float16 to_float16(float x) { return __builtin_bit_cast(float16, (_Float16)x); }
