// A row times a gradient, for per-sample weights. docs/formats.md is the specification.
#pragma once

namespace zch {

// Up to 128 products: in 8 lanes as far as those are full, and then one by one.
inline float short_dot(const float* a, const float* b, int size) {
  float sum = 0;
  int j = 0;
  if (size >= 8) {
    float lanes[8] = {};
    for (; j + 8 <= size; j += 8) {
      for (int l = 0; l < 8; ++l) lanes[l] += a[j + l] * b[j + l];
    }
    sum = ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) +
          ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7]));
  }
  for (; j < size; ++j) sum += a[j] * b[j];
  return sum;
}

// A longer one is the sum of its two halves'. This is that recursion, which a GPU cannot afford.
inline float dot(const float* a, const float* b, int size) {
  struct Split {
    int second_size;  // Zero once the first half is done.
    float first_sum;
  } splits[10];  // Enough for any dim.
  for (int depth = 0;;) {
    for (; size > 128; size = size / 16 * 8) splits[depth++] = {size - size / 16 * 8, 0};
    float sum = short_dot(a, b, size);
    a += size, b += size;
    while (depth > 0 && splits[depth - 1].second_size == 0) sum = splits[--depth].first_sum + sum;
    if (depth == 0) return sum;
    size = splits[depth - 1].second_size;
    splits[depth - 1] = {0, sum};
  }
}

}  // namespace zch
