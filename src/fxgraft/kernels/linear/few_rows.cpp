// A linear layer for an x of few rows, on a weight that is read where it lies, in either order.
//
// Each thread streams its share of the weight from memory once, a tile at a time, and multiplies the tile with
// every row of x while the next tile is being fetched.

const bool has_few_rows = define(
    "few_rows", "few_rows(Tensor x, Tensor weight, Tensor? bias) -> Tensor", [](uint64_t* stack, uint64_t, uint64_t) {
      const Tensor x(stack[0]), weight(stack[1]), bias(stack[2], true);
      require(weight.is(kDtype, 2) && (weight.strides[0] == 1 || weight.strides[1] == 1),
              "The weight must be a matrix of x's dtype, with a stride of 1");
      const int64_t outputs = weight.sizes[0], depth = weight.sizes[1], rows = rows_of(x, bias, outputs, depth);
      const bool depth_first = weight.strides[1] != 1;
      const Problem problem{nullptr, weight.as<Element>(), bias.as<Element>(), result_of(stack, x, outputs),
                            rows,    outputs,              depth,              0,
                            weight.strides[depth_first]};
      const auto run = depth_first ? with_outputs_in_lanes
                                   : fills_lanes(rows, depth) ? with_rows_in_lanes : with_depths_in_lanes;
      require(!rows || !run(x.as<Element>(), problem, threads_for(rows * outputs * depth)), kNoMemory);
    });
