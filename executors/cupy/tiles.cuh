// What every generated kernel uses. It includes nothing, so NVRTC needs no CUDA toolkit.

typedef long long int64;

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

#ifdef __CUDA_ARCH__
__device__ inline float widen(float16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
__device__ inline float16 to_float16(float x) {
  float16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}
__device__ inline float round_to_bfloat16(float x) {
  int bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(bits) : "f"(x));
  return __int_as_float(bits);
}
__device__ inline float fast_divide(float a, float b) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}
__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
__device__ inline float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
// These two take neighbouring elements, which share a register.
__device__ inline void widen_pair(float* to, bfloat16 low, bfloat16 high) {
  unsigned pair;
  asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(low.bits), "h"(high.bits));
  to[0] = __int_as_float(pair << 16), to[1] = __int_as_float(pair & 0xffff0000);
}
__device__ inline void fma_pair(bfloat16* to, bfloat16 a0, bfloat16 a1, bfloat16 b0, bfloat16 b1, bfloat16 c0, bfloat16 c1) {
  asm("{ .reg .b32 a, b, c; mov.b32 a, {%2, %3}; mov.b32 b, {%4, %5}; mov.b32 c, {%6, %7};"
      "  fma.rn.bf16x2 a, a, b, c; mov.b32 {%0, %1}, a; }"
      : "=h"(to[0].bits), "=h"(to[1].bits)
      : "h"(a0.bits), "h"(a1.bits), "h"(b0.bits), "h"(b1.bits), "h"(c0.bits), "h"(c1.bits));
}
#endif
__device__ inline bfloat16 to_bfloat16(float x) { return {(unsigned short)(__float_as_int(round_to_bfloat16(x)) >> 16)}; }
__device__ inline float widen(bfloat16 x) { return __int_as_float((unsigned)x.bits << 16); }

// The maximum and minimum of torch: NaN wins.
struct maximum { template <class T> __device__ T operator()(T a, T b) const { return a > b || a != a ? a : b; } };
struct minimum { template <class T> __device__ T operator()(T a, T b) const { return a < b || a != a ? a : b; } };
struct add { template <class T> __device__ T operator()(T a, T b) const { return a + b; } };

// A thread moves N neighbouring elements at once, 16 bytes to an instruction.
template <int BYTES> struct Word;
template <> struct Word<1> { typedef unsigned char type; };
template <> struct Word<2> { typedef unsigned short type; };
template <> struct Word<4> { typedef unsigned type; };
template <> struct Word<8> { typedef uint2 type; };
template <> struct Word<16> { typedef uint4 type; };

template <int N, class T> union Packed {
  static const int BYTES = N * sizeof(T) < 16 ? N * sizeof(T) : 16, WORDS = N * sizeof(T) / BYTES;
  typedef typename Word<BYTES>::type word;
  word words[WORDS];
  T elements[N];
};

template <int N, class T> __device__ inline void load(T* to, const T* from, bool wanted) {
  typedef Packed<N, T> P;
  P packed = {};
  _Pragma("unroll") for (int k = 0; k < P::WORDS; k++) if (wanted) packed.words[k] = ((const typename P::word*)from)[k];
  _Pragma("unroll") for (int k = 0; k < N; k++) to[k] = packed.elements[k];
}

template <int N, class T> __device__ inline void store(T* to, const T* from, bool wanted) {
  typedef Packed<N, T> P;
  P packed;
  _Pragma("unroll") for (int k = 0; k < N; k++) packed.elements[k] = from[k];
  _Pragma("unroll") for (int k = 0; k < P::WORDS; k++) if (wanted) ((typename P::word*)to)[k] = packed.words[k];
}

template <int N, class T> __device__ inline void repeat(T* to, const T* from, bool wanted) {
  T value = wanted ? *from : T();
  _Pragma("unroll") for (int k = 0; k < N; k++) to[k] = value;
}

// Combines the values of LANES threads that lie STEP apart. Each of them gets the result.
template <int STEP, int LANES, int THREADS, class T, class Op> __device__ inline T across(T value, Op op) {
  const int END = STEP * LANES, WARPS_STEP = STEP < 32 ? 32 : STEP;
  _Pragma("unroll") for (int gap = STEP; gap < END && gap < 32; gap *= 2)
    value = op(value, (T)__shfl_xor_sync(0xffffffff, value, gap));
  if (END > WARPS_STEP) {
    __shared__ T shared[THREADS];
    shared[threadIdx.x] = value;
    __syncthreads();
    const int first = threadIdx.x / END * END + threadIdx.x % WARPS_STEP;
    value = shared[first];
    _Pragma("unroll") for (int gap = WARPS_STEP; gap < END; gap += WARPS_STEP) value = op(value, shared[first + gap]);
    __syncthreads();
  }
  return value;
}

// A thread holds some rows (i) and columns (j) of each tile, in arrays that unrolling turns into registers.
#define EACH(k, count) _Pragma("unroll") for (int k = 0; k < count; k++)
#define EVERY(k, count, step) _Pragma("unroll") for (int k = 0; k < count; k += step)
