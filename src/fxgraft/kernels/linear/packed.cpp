// A linear layer on a weight that is packed in panels.

constexpr int64_t kBlockBytes = 128 << 10;  // The panels that stay in a core's own cache while all rows pass.
constexpr int64_t kBandRows = 32 * kMostRows;  // The rows of one job.

struct Packed {
  const uint32_t* panels;
  int64_t outputs, depth;
  const float* scales;
  const Element* bias;
};

inline void fetch_tile(const Element* tile, int64_t stride, int rows) {
  for (int row = 0; row < rows; ++row, tile += stride) {
    for (int at = 0; at < kPanel; at += kCacheLine / sizeof(Element)) __builtin_prefetch(tile + at, 0, 2);
  }
}

// Finishes the sums of the panel at `column`. `addend` lies as `to` does. The ReLU keeps NaN.
template <bool Scales, bool Adds>
__attribute__((noinline)) void store_tile(const Packed& weight, int64_t column, const float* sums, int rows, Element* to,
                                          const Element* addend, bool relu) {
  const int columns = weight.outputs - column < kPanel ? weight.outputs - column : kPanel;
  const Floats floor = Floats{} + (relu ? 0.0f : -__builtin_inff());
  for (int first = 0; first < columns; first += kLanes) {
    const int count = columns - first;
    const Floats bias = weight.bias ? load_some(weight.bias + column + first, count) : Floats{};
    const Floats scales = Scales ? load_some(weight.scales + column + first, count) : Floats{};
    for (int64_t row = 0, at = first; row < rows; ++row, at += weight.outputs) {
      Floats sum = load<Floats>(sums + row * kPanel + first);
      sum = (Scales ? sum * scales : sum) + bias;
      if (Adds) sum = rounded(sum) + load_some(addend + at, count);
      store_some(sum < floor ? floor : sum, to + at, count);
    }
  }
}

template <int Depths>
void multiply_packed(const Input<Depths>* x, int64_t x_stride, int64_t rows, const Packed& weight, Element* out) {
  const int64_t steps = weight.depth / Depths, words = steps * kPanel, panels = (weight.outputs + kPanel - 1) / kPanel;
  const int64_t passes = ((rows < kBandRows ? rows : kBandRows) + kMostRows - 1) / kMostRows;
  const int64_t block = passes < 16 || words * 4 > kBlockBytes ? 1 : kBlockBytes / (words * 4);
  const int64_t sweeps = passes * (rows <= 2 || kLanes == 16 ? 1 : 2);
  const int threads = threads_for(rows * weight.outputs * weight.depth);
  const int64_t blocks = (panels + block - 1) / block, bands = (rows + kBandRows - 1) / kBandRows;
  const Jobs jobs(blocks * bands, threads);
#pragma omp parallel num_threads(threads)
  for (int64_t helped = 0, job; (job = jobs.take(helped)) >= 0;) {
    const int64_t first = job % blocks * block, last = first + block < panels ? first + block : panels;
    const int64_t top = job / blocks * kBandRows, bottom = top + kBandRows < rows ? top + kBandRows : rows;
    const uint32_t* wanted = sweeps == 1 ? weight.panels + first * words + 1536 : weight.panels + last * words;
    Ahead next{reinterpret_cast<uintptr_t>(wanted), (kPanel * 4 + sweeps - 1) / sweeps};
    for (int64_t row = top; row < bottom; row += kMostRows) {
      const int count = bottom - row < kMostRows ? bottom - row : kMostRows;
      for (int64_t panel = first; panel < last; ++panel) {
        const int64_t column = panel * kPanel;
        Element* to = out + row * weight.outputs + column;
        fetch_tile(to, weight.outputs, count);
        alignas(kCacheLine) float sums[kMostRows * kPanel];
        multiply_panel<Depths>(x + row * x_stride, x_stride, count, weight.panels + panel * words, steps, sums, kPanel, next);
        store_tile<Depths == 4, false>(weight, column, sums, count, to, nullptr, false);
      }
    }
  }
}

template <int Depths>
void run_packed(uint64_t* stack, const Tensor& x, Packed weight, const Tensor& bias) {
  const int64_t rows = rows_of(x, bias, weight.outputs, weight.depth);
  const Widened wide(x.as<Element>(), kTakesPairs<Depths> ? 0 : rows * weight.depth);
  weight.bias = bias.as<Element>();
  Element* out = result_of(stack, x, weight.outputs);
  if (rows) multiply_packed<Depths>(reinterpret_cast<const Input<Depths>*>(wide.data), weight.depth, rows, weight, out);
}

// What precedes the panels. The weight's tensor shows only this, so that its size is the same in either format.
struct Header {
  int64_t depths, outputs, depth, unused[5];
};

inline int64_t packed_bytes(const Header& header) {
  return sizeof header + (header.outputs + kPanel - 1) / kPanel * kPanel * (header.depth / header.depths) * 4;
}

inline const Header& header_of(const Tensor& packed, int64_t outputs) {
  int64_t bytes, offset;
  aoti_torch_get_storage_size(packed.handle, &bytes), aoti_torch_get_storage_offset(packed.handle, &offset);
  const Header* header = packed.as<Header>();
  require(!offset && bytes >= int64_t(sizeof(Header)) && header->depths > 0 && bytes == packed_bytes(*header) &&
              header->outputs == outputs,
          "The weight is not what pack gave");
  return *header;
}

template <int Depths>
bool pack_weight(uint64_t* stack, const Tensor& weight) {
  const Header header{Depths, weight.sizes[0], weight.sizes[1], {}};
  const int64_t bytes = packed_bytes(header);
  char* to = result<char>(stack, &bytes, 1, aoti_torch_dtype_uint8());
  memcpy(to, &header, sizeof header);
  const int64_t steps = header.depth / Depths;
  uint32_t lost = 0, *panels = reinterpret_cast<uint32_t*>(to + sizeof header);
#pragma omp parallel for reduction(| : lost) num_threads(threads_for(header.outputs * header.depth))
  for (int64_t column = 0; column < header.outputs; column += kPanel) {
    if (lost) continue;
    lost |= !pack_panel<Depths>(weight.as<Element>() + column * weight.strides[0], weight.strides[0], weight.strides[1],
                                header.outputs - column, header.depth, panels + column * steps);
  }
  if (lost) aoti_torch_delete_tensor_object(reinterpret_cast<AtenTensorHandle>(*stack));
  return !lost;
}

// A weight whose every number is a bfloat16, as in a checkpoint that was widened on loading, takes half the bytes.
const bool has_pack = define("pack", "pack(Tensor weight) -> Tensor", [](uint64_t* stack, uint64_t, uint64_t) {
  const Tensor weight(stack[0]);
  require(weight.is(kDtype, 2), "A weight to pack is a matrix of this library's dtype");
  if (weight.sizes[1] % 2 || !pack_weight<2>(stack, weight)) pack_weight<1>(stack, weight);
});

const bool has_packed_linear = define(
    "packed_linear", "packed_linear(Tensor x, Tensor packed, Tensor? bias, int outputs) -> Tensor",
    [](uint64_t* stack, uint64_t, uint64_t) {
      const Tensor x(stack[0]), packed(stack[1]), bias(stack[2], true);
      const Header* header = &header_of(packed, stack[3]);
      const Packed weight{reinterpret_cast<const uint32_t*>(header + 1), header->outputs, header->depth, {}, {}};
      (header->depths == 1 ? run_packed<1> : run_packed<2>)(stack, x, weight, bias);
    });
