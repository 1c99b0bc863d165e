// x and out are contiguous, one of the weight's strides is 1, and bias may be null. Returns 0, or 1 if memory ran out.
extern "C" int linear(const Element* x, const Element* weight, const Element* bias, Element* out, int64_t rows,
                      int64_t outputs, int64_t depth, int64_t output_stride, int64_t depth_stride, int64_t threads) {
  const bool depth_first = depth_stride != 1;
  const int64_t stride = depth_first ? depth_stride : output_stride;
  const Problem problem{nullptr, weight, bias, out, rows, outputs, depth, 0, stride};
  if (rows * outputs * depth < kLeastWorkForThreads) threads = 1;
  if (depth_first) return with_outputs_in_lanes(x, problem, threads);
  return (fills_lanes(rows, depth) ? with_rows_in_lanes : with_depths_in_lanes)(x, problem, threads);
}
