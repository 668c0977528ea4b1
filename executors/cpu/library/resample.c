// Average pooling, linear interpolation and edge padding of channels-last images, and their gradients.
//
// In each, a pixel of the result is a weighted sum of pixels, with one factor of each weight for the row and one for
// the column. So each axis gets a table of taps. For a gradient the table is turned round, and nothing is scattered.
#include "images.h"
#include "streams.h"

#define WIDE 4  // vectors of channels that are summed side by side

enum { AVERAGE = 0, AVERAGE_INSIDE = 1, ADAPTIVE = 2, LINEAR = 3, LINEAR_ALIGNED = 4, REFLECT = 5, REPLICATE = 6 };

typedef struct {
  i64 kind, size, stride, padding;
  double scale;  // outputs for each input, or 0 if that follows from their numbers
} axis;

typedef struct {
  i64 threads;
  images x, out;  // their elements are STREAMED
  i64 is_backward;
  axis down, across;
  char *down_table, *across_table;
} arguments;

// What one output of the forward op reads along an axis. All taps but the first have the same weight.
typedef struct {
  i64 first, count, step;
  float lead, rest, divisor;
} reading;

static reading reading_of(axis a, i64 inputs, i64 outputs, i64 at) {
  const i64 start = at * a.stride - a.padding;
  if (a.kind == REPLICATE) return (reading){most(0, least(start, inputs - 1)), 1, 0, 1, 1, 1};
  if (a.kind == REFLECT)
    return (reading){start < 0 ? -start : least(start, 2 * (inputs - 1) - start), 1, 0, 1, 1, 1};
  if (a.kind == ADAPTIVE) {
    const i64 first = at * inputs / outputs, count = ceil_div((at + 1) * inputs, outputs) - first;
    return (reading){first, count, 1, 1, 1, count};
  }
  if (a.kind == AVERAGE || a.kind == AVERAGE_INSIDE) {
    const i64 end = least(start + a.size, inputs + a.padding), count = least(end, inputs) - most(start, 0);
    return (reading){most(start, 0), count, 1, 1, 1, a.kind == AVERAGE ? end - start : count};
  }
  // As in torch, a place is rounded to float32 once, and a tap of weight 0 is still read.
  if (inputs == outputs) return (reading){at, 2, 0, 1, 0, 1};
  const float ratio = a.scale > 0 ? (float)(1 / a.scale) : (float)inputs / outputs;
  const float aligned = (float)(inputs - 1) / most(outputs - 1, 1) * at;
  const float place = a.kind == LINEAR ? (double)ratio * (at + 0.5f) - 0.5 : aligned;
  const i64 first = least(place, inputs - 1);
  const float rest = place < 0 ? 0 : place - first > 1 ? 1 : place - first;
  return (reading){first, 2, first < inputs - 1, 1 - rest, rest, 1};
}

typedef struct {
  i64 offset;
  float weight, divisor;  // the second is the same for all the taps of a position
} tap;

// The taps of position `i` are those from `starts[i]` to `starts[i + 1]`.
typedef struct {
  i64 *starts;
  tap *taps;
} table;

// For `targets` positions of the result, which read `sources` that lie `stride` apart. It is a counting sort.
static table table_of(axis a, i64 sources, i64 stride, i64 targets, int is_backward, char *memory) {
  const table t = {(i64 *)memory, (tap *)(memory + 8 * (targets + 2))};
  const i64 inputs = is_backward ? targets : sources, outputs = is_backward ? sources : targets;
  __builtin_memset(t.starts, 0, 8 * (targets + 2));
  for (int fills = 0; fills < 2; fills++) {
    for (i64 at = 0; at < outputs; at++) {
      const reading r = reading_of(a, inputs, outputs, at);
      for (i64 k = 0, input = r.first; k < r.count; k++, input += r.step) {
        const float weight = k ? r.rest : r.lead;
        if (!fills) t.starts[(is_backward ? input : at) + 2]++;
        else if (is_backward) t.taps[t.starts[input + 1]++] = (tap){at * stride, weight / r.divisor, 1};
        else t.taps[t.starts[at + 1]++] = (tap){input * stride, weight, r.divisor};
      }
    }
    for (i64 i = 2; i < targets + 2 && !fills; i++) t.starts[i] += t.starts[i - 1];
  }
  return t;
}

typedef struct {
  const tap *first, *end;
} taps;

INLINE taps taps_at(table t, i64 at) { return (taps){t.taps + t.starts[at], t.taps + t.starts[at + 1]}; }

// `count` channels of one pixel, in `width` vectors.
INLINE void sum(const element *from, element *to, taps rows, taps columns, float zero, i64 count, const int width) {
  vec sums[WIDE];
  float divisor = 1;
  UNROLLED for (int v = 0; v < width; v++) sums[v] = splat_f32(zero);
  for (const tap *i = rows.first; i < rows.end; i++)
    for (const tap *j = columns.first; j < columns.end; j++) {
      const element *source = from + i->offset + j->offset;
      const float weight = i->weight * j->weight;
      UNROLLED for (int v = 0; v < width; v++)
        sums[v] += weight * (count < LANES ? widen_some(source, count) : widen(source + v * LANES));
      divisor = i->divisor * j->divisor;
    }
  UNROLLED for (int v = 0; v < width; v++) store_rounded(to + v * LANES, sums[v] / divisor, least(count, LANES));
}

// Widths of padding may come from data, so only the kernel can tell.
static int is_sound(axis a, i64 inputs, i64 outputs) {
  return inputs > 0 && outputs > 0 && (a.kind != REFLECT || most(a.padding, outputs - inputs - a.padding) < inputs);
}

int kernel(const arguments *m) {
  const images x = m->x, out = m->out, *before = m->is_backward ? &out : &x, *after = m->is_backward ? &x : &out;
  if (!is_sound(m->down, before->height, after->height) || !is_sound(m->across, before->width, after->width))
    return INDEX_OUT_OF_RANGE;
  const table down = table_of(m->down, x.height, x.row_stride, out.height, m->is_backward, m->down_table);
  const table across = table_of(m->across, x.width, x.pixel_stride, out.width, m->is_backward, m->across_table);
  const float zero = m->is_backward || m->across.kind <= ADAPTIVE ? 0.0f : -0.0f;  // a copy keeps the sign of a zero
  const i64 pixels = out.count * out.height * out.width;
#pragma omp parallel num_threads(m->threads) if ((pixels + x.count * x.height * x.width) * x.channels > 32768)
  {
    const range mine = my_share(pixels);
    i64 column = mine.begin % out.width, row = mine.begin / out.width % out.height;
    for (i64 at = mine.begin, image = at / out.width / out.height; at < mine.end; at++) {
      const element *from = (const element *)x.first + image * x.image_stride;
      element *to = (element *)out.first + at * x.channels;
      const taps rows = taps_at(down, row), columns = taps_at(across, column);
      i64 c = 0;
      for (; c + WIDE * LANES <= x.channels; c += WIDE * LANES) sum(from + c, to + c, rows, columns, zero, LANES, WIDE);
      for (; c < x.channels; c += LANES) sum(from + c, to + c, rows, columns, zero, x.channels - c, 1);
      if (++column == out.width) column = 0, row++;
      if (row == out.height) row = 0, image++;
    }
  }
  return 0;
}
