// The gradient of max pooling: each of the result's goes to the pixel that its index names.
#include "images.h"

#define CHANNELS 64  // of one image, which a thread has to itself

typedef struct {
  i64 threads;
  images grad, out;    // `out` is dense and channels-last
  const i64 *indices;  // dense and channels-last, in the shape of `grad`
} arguments;

int kernel(const arguments *m) {
  const images grad = m->grad, out = m->out;
  const i64 channels = out.channels, pixels = out.height * out.width;
#pragma omp parallel for collapse(2) num_threads(m->threads) if (out.count * channels * pixels > 32768)
  for (i64 image = 0; image < out.count; image++)
    for (i64 first = 0; first < channels; first += CHANNELS) {
      const i64 count = least(CHANNELS, channels - first),
                *indices = m->indices + image * grad.height * grad.width * channels + first;
      float *to = out.first + image * pixels * channels + first;
      if (count == channels) __builtin_memset(to, 0, 4 * pixels * channels);
      for (i64 at = 0; at < pixels && count < channels; at++) __builtin_memset(to + at * channels, 0, 4 * count);
      for (i64 row = 0; row < grad.height; row++)
        for (i64 column = 0; column < grad.width; column++, indices += channels) {
          const float *from = pixel(&grad, image, row, column) + first * grad.channel_stride;
          for (i64 c = 0; c < count; c++)
            if ((uint64_t)indices[c] < (uint64_t)pixels) to[indices[c] * channels + c] += from[c * grad.channel_stride];
        }
    }
  return 0;
}
