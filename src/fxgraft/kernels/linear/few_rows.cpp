// A linear layer for an x of few rows, on a weight that is read where it lies, in either order.
//
// Each thread streams its share of the weight from memory once, a tile at a time, and multiplies the tile with
// every row of x while the next tile is being fetched.

// With more than `most_rows`, which is known only in the call if sizes are dynamic, oneDNN does the work.
const bool has_few_rows = define(
    "few_rows", "few_rows(Tensor x, Tensor weight, Tensor? bias, int most_rows=-1) -> Tensor",
    [](uint64_t* stack, uint64_t, uint64_t) {
      Tensor x(stack[0]), weight(stack[1]), bias(stack[2], true);
      require(weight.is(kDtype, 2) && (weight.strides[0] == 1 || weight.strides[1] == 1),
              "The weight must be a matrix of x's dtype, with a stride of 1");
      const int64_t outputs = weight.sizes[0], depth = weight.sizes[1], rows = rows_of(x, bias, outputs, depth);
      if (uint64_t(rows) > stack[3] && aoti_torch_cpu__linear_pointwise) {
        return require(
            !aoti_torch_cpu__linear_pointwise(x.handle, weight.handle, bias.handle ? &bias.handle : nullptr, "none",
                                              nullptr, 0, nullptr, reinterpret_cast<AtenTensorHandle*>(stack)),
            "oneDNN could not run a linear layer");
      }
      const bool depth_first = weight.strides[1] != 1;
      const Problem problem{
          nullptr, weight.as<Element>(),       bias.as<Element>(), result_of(stack, x, outputs), rows, outputs, depth,
          0,       weight.strides[depth_first]};
      const auto run = depth_first                ? with_outputs_in_lanes
                       : fills_lanes(rows, depth) ? with_rows_in_lanes
                                                  : with_depths_in_lanes;
      if (rows) run(x.as<Element>(), problem, threads_for(rows * outputs * depth));
    });
