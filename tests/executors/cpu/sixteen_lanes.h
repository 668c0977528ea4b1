// Included first, this builds kernels with the lanes and tiles of AVX-512 for a processor that has only AVX2.
//
// gcc splits the vectors. Where the headers would name an instruction, they take their portable form.
#define __AVX512F__ 1
#undef __AVX2__

#define __builtin_ia32_loadups512_mask(p, others, mask)       \
  ({                                                          \
    vf32 loaded = others;                                     \
    move_lanes((float *)&loaded, (const float *)(p), (mask)); \
    loaded;                                                   \
  })
#define __builtin_ia32_storeups512_mask(p, v, mask)           \
  ({                                                          \
    const vf32 stored = v;                                    \
    move_lanes((float *)(p), (const float *)&stored, (mask)); \
  })

static __attribute__((noinline, unused)) void move_lanes(float *to, const float *from, unsigned short mask) {
  for (int lane = 0; lane < 16; lane++)
    if (mask >> lane & 1) to[lane] = from[lane];
}
