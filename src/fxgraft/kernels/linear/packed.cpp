// A linear layer on a weight that is packed in panels.

constexpr int64_t kBlockBytes = 128 << 10;  // The panels that stay in a core's own cache while all rows pass.
constexpr int64_t kBandPasses = 32;         // A job has about this many times kMostRows rows.

struct Packed {
  const uint32_t* panels;
  int64_t depths, outputs, depth;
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
__attribute__((noinline)) void store_tile(const Packed& weight, int64_t column, const float* sums, int rows,
                                          Element* to, const Element* addend, bool relu) {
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

// How a layer is cut into jobs: blocks of panels, by bands of rows.
struct Cut {
  int64_t panels, words, sweeps, band, block, blocks, jobs;

  Cut() = default;
  Cut(const Packed& weight, int64_t rows) {
    const int64_t all = (rows + kMostRows - 1) / kMostRows, bands = all < kBandPasses ? 1 : all / kBandPasses;
    const int64_t passes = (all + bands - 1) / bands;
    band = passes * kMostRows;
    panels = (weight.outputs + kPanel - 1) / kPanel, words = weight.depth / weight.depths * kPanel;
    sweeps = passes * (rows <= 2 || kLanes == 16 ? 1 : 2);
    block = passes < 16 || words * 4 > kBlockBytes || !words ? 1 : kBlockBytes / (words * 4);
    blocks = (panels + block - 1) / block, jobs = rows ? blocks * ((rows + band - 1) / band) : 0;
  }
};

template <int Depths>
void multiply_job(const void* input, int64_t rows, const Packed& weight, const Cut& cut, int64_t job, Element* out) {
  const Inputs<Depths> x{static_cast<const Input<Depths>*>(input), weight.depth};
  const int64_t first = job % cut.blocks * cut.block,
                last = first + cut.block < cut.panels ? first + cut.block : cut.panels;
  const int64_t top = job / cut.blocks * cut.band, bottom = top + cut.band < rows ? top + cut.band : rows;
  const uint32_t* wanted = weight.panels + (cut.sweeps == 1 ? first * cut.words + 1536 : last * cut.words);
  Ahead next{reinterpret_cast<uintptr_t>(wanted), (kPanel * 4 + cut.sweeps - 1) / cut.sweeps};
  for (int64_t row = top; row < bottom; row += kMostRows) {
    const int count = bottom - row < kMostRows ? bottom - row : kMostRows;
    for (int64_t panel = first; panel < last; ++panel) {
      Element* to = out + row * weight.outputs + panel * kPanel;
      fetch_tile(to, weight.outputs, count);
      if (Depths == 4)
        __builtin_prefetch(weight.scales + panel * kPanel), __builtin_prefetch(weight.scales + panel * kPanel + 16);
      alignas(kCacheLine) float sums[kMostRows * kPanel];
      multiply_panel<Depths>(x, row, count, weight.panels + panel * cut.words, cut.words / kPanel, sums, kPanel, next);
      store_tile<Depths == 4, false>(weight, panel * kPanel, sums, count, to, nullptr, false);
    }
  }
}

// Up to three layers of one depth.
void multiply_packed(const Tensor& x, int64_t rows, const Packed* layers, int count, Element* const* results) {
  Cut cuts[3];
  int64_t total = 0, work = 0;
  for (int at = 0; at < count; ++at) {
    total += (cuts[at] = Cut(layers[at], rows)).jobs, work += rows * layers[at].outputs * layers[at].depth;
  }
  const Widened wide(x.as<Element>(), kTakesPairs<2> && layers->depths == 2 ? 0 : rows * layers->depth);
  const Jobs jobs(total, threads_for(work));
#pragma omp parallel num_threads(jobs.threads)
  for (int64_t helped = 0, job; (job = jobs.take(helped)) >= 0;) {
    int at = 0;
    for (; job >= cuts[at].jobs; ++at) job -= cuts[at].jobs;
    const int depths = layers[at].depths;
    (depths == 1   ? multiply_job<1>
     : depths == 2 ? multiply_job<2>
                   : multiply_job<4>)(wide.data, rows, layers[at], cuts[at], job, results[at]);
  }
}

void run_packed(uint64_t* stack, const Tensor& x, const Packed& weight, const Tensor& bias) {
  const int64_t rows = rows_of(x, bias, weight.outputs, weight.depth);
  Element* const out = result_of(stack, x, weight.outputs);
  multiply_packed(x, rows, &weight, 1, &out);
}

// What precedes the panels. The weight's tensor shows only this, so that its size is the same in either format.
struct Header {
  int64_t depths, outputs, depth, unused[5];
};

inline int64_t packed_bytes(const Header& header) {
  return sizeof header + (header.outputs + kPanel - 1) / kPanel * kPanel * (header.depth / header.depths) * 4;
}

inline Packed packed_in(const Tensor& packed, int64_t outputs, const Tensor& bias) {
  int64_t bytes, offset;
  aoti_torch_get_storage_size(packed.handle, &bytes), aoti_torch_get_storage_offset(packed.handle, &offset);
  const Header* header = packed.as<Header>();
  require(!offset && bytes >= int64_t(sizeof(Header)) && header->depths > 0 && bytes == packed_bytes(*header) &&
              header->outputs == outputs,
          "The weight is not what pack gave");
  return {
      reinterpret_cast<const uint32_t*>(header + 1), header->depths, outputs, header->depth, {}, bias.as<Element>()};
}

template <int Depths>
bool pack_weight(uint64_t* stack, const Tensor& weight) {
  const Header header{Depths, weight.sizes[0], weight.sizes[1], {}};
  const int64_t bytes = packed_bytes(header);
  char* to = result<char>(stack, &bytes, 1, aoti_torch_dtype_uint8());
  memcpy(to, &header, sizeof header);
  const int64_t steps = header.depth / Depths;
  uint32_t lost = 0, *panels = reinterpret_cast<uint32_t*>(to + sizeof header);
#pragma omp parallel for reduction(| : lost) num_threads(threads_for(header.outputs* header.depth))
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

const bool has_packed_linear =
    define("packed_linear", "packed_linear(Tensor x, Tensor packed, Tensor? bias, int outputs) -> Tensor",
           [](uint64_t* stack, uint64_t, uint64_t) {
             const Tensor x(stack[0]), packed(stack[1]), bias(stack[2], true);
             run_packed(stack, x, packed_in(packed, stack[3], bias), bias);
           });
