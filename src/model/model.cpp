#include "model/model.h"

#include <algorithm>
#include <numeric>
#include <set>

#include <fmt/format.h>

#include "core/error.h"
#include "core/host.h"
#include "core/integer_codes.h"
#include "core/sizes.h"
#include "core/thread_pool.h"
#include "model/tensor_parallel.h"

namespace tonic {
namespace {

// The encoding that holds the same values in groups that this rank's part of the parameter keeps whole, and
// that the kernels take: a power of two from 16 to 128 columns wide. Plain if there is none.
Encoding fitted(Encoding encoding, const Parameter& parameter, const Cut& cut) {
  constexpr int64_t kNarrowestGroup = 16;
  if (!encoding.is_grouped()) return encoding;
  if (encoding == kMxfp4) {
    require(cut.cols.count % kMxfp4.group_cols == 0,
            "{} has {} columns{}, which do not fill MXFP4's blocks of {}", parameter.name(), cut.cols.count,
            cut.cols.count < parameter.cols ? " on this rank" : "", kMxfp4.group_cols);
    return encoding;
  }
  if (encoding.is_integer()) {
    // A row's last group may be short, unless ranks divide the row.
    const int64_t bounds = cut.cols.count < parameter.cols
                               ? std::gcd(std::gcd(cut.cols.first, cut.cols.count), parameter.cols)
                               : 0;
    if (std::gcd(bounds, parameter.cols) % kIntegerChunk != 0) return {};
    encoding.group_cols = std::gcd(encoding.group_cols, bounds);
    return encoding;
  }
  const auto keep_whole = [](int64_t& size, auto... bounds) { ((size = std::gcd(size, bounds)), ...); };
  for (const int64_t rows : parameter.segments) keep_whole(encoding.group_rows, rows, kFp8Block);
  for (const Cut::Run& run : cut.row_runs) keep_whole(encoding.group_rows, run.first, run.count);
  keep_whole(encoding.group_cols, kFp8Block);
  if (cut.cols.count < parameter.cols)
    keep_whole(encoding.group_cols, cut.cols.first, cut.cols.count, parameter.cols);
  encoding.fp8_activations = encoding == kFp8ByBlock && cut.cols.count % kFp8Block == 0;
  return encoding.group_cols >= kNarrowestGroup ? encoding : Encoding{};
}

// Uploads a rank's part of some whole rows, which are encoded as the weight is.
void upload_encoded_rows(Backend& backend, const Weight& weight, const Cut& cut, int64_t first_row,
                         int64_t rows, const void* codes, const void* scales) {
  cut.upload(backend, weight.shard ? weight.shard->values : weight.values, first_row, rows, codes);
  if (!weight.values.scales) return;
  (weight.values.encoding.is_grouped() ? cut : cut.rows_alone())
      .upload(backend, weight.values.scales, first_row, rows, scales);
}

// The same for rows that produce(row, values) gives in float, a bounded block at a time.
template <class Produce>
void upload_produced_rows(Backend& backend, const Weight& weight, const Cut& cut, int64_t first_row,
                          int64_t rows, const Produce& produce) {
  constexpr int64_t kBlockBytes = 16 << 20;
  if (!cut.touches(first_row, rows)) return;
  const Encoding& encoding = weight.values.encoding;
  const int64_t cols = cut.whole_cols;
  const int64_t band = encoding.group_rows;  // The rows that are encoded together.
  const int64_t row_bytes = cut.whole_row_bytes(weight.values);
  const int64_t scale_bytes = encoding.is_plain() ? 0 : encoding.scale_bytes(cols);
  const int64_t block_rows = std::min(rows, round_up(ceil_div(kBlockBytes, row_bytes), band));
  ThreadPool threads(row_bytes * rows > kBlockBytes / 16 ? usable_cores() : 1);
  std::vector<float> scratch(threads.size() * band * cols);
  std::vector<std::byte> codes(block_rows * row_bytes);
  std::vector<std::byte> scales(block_rows * scale_bytes);

  for (int64_t done = 0; done < rows; done += block_rows) {
    const int64_t count = std::min(block_rows, rows - done);
    if (!cut.touches(first_row + done, count)) continue;
    threads.for_each(count / band, [&](int64_t index, int worker) {
      const int64_t top = index * band;
      float* values = &scratch[worker * band * cols];
      for (int64_t row = 0; row < band; ++row) produce(done + top + row, values + row * cols);
      if (encoding.is_plain())
        return convert(values, DType::f32, &codes[top * row_bytes], weight.values.dtype, cols);
      encoding.encode(values, cols, &codes[top * row_bytes], &scales[top * scale_bytes]);
    });
    upload_encoded_rows(backend, weight, cut, first_row + done, count, codes.data(), scales.data());
  }
}

}  // namespace

Encodings encode_projections(const ModelSpec& spec, const std::function<Encoding(const Parameter&)>& choose) {
  Encodings encodings;
  for (const Parameter& parameter : ParameterTable(spec)) {
    if (parameter.kind == ParameterKind::projection) encodings[parameter.name()] = choose(parameter);
  }
  return encodings;
}

bool is_encodable_table(const Parameter& parameter, const ModelSpec& spec) {
  return parameter.kind == ParameterKind::table &&
         (parameter.role == Role::embedding || parameter.role == Role::head ||
          parameter.role == Role::layer_embeddings) &&
         !spec.learned_positions;
}

std::string ModelFormat::dtype_name() const {
  std::set<std::string_view> names;
  for (const auto& [_, encoding] : encodings) {
    if (encoding != kMxfp4) names.insert(encoding.is_plain() ? name_of(activations) : encoding.name());
  }
  if (names.size() < 2) return std::string(names.empty() ? name_of(activations) : *names.begin());
  return fmt::format("{} and {}", fmt::join(names.begin(), std::prev(names.end()), ", "), *names.rbegin());
}

Model::Model(Backend& backend, const ModelSpec& spec, const ModelFormat& format)
    : backend_(backend),
      spec_(rank_spec(spec, format.tensor_parallel)),
      format_(format),
      parameters_(spec),
      trained_(trained_tensors(parameters_, format_.lora)),
      shares_(share_rows(parameters_, trained_, format_.sharding)),
      pool_(backend) {
  require(!format_.trainable || format_.lora || format_.encodings.empty(),
          "quantized weights cannot be trained");
  if (format_.context == 0) format_.context = spec_.usual_context();

  if (format_.sharding.stage == Sharding::kLastStage) {
    require(format_.encodings.empty(),
            "--zero 3 cannot divide quantized weights: use --zero 2, or --dtype bf16");
    declare_shards();
  } else {
    for (const Parameter& parameter : parameters_) {
      cuts_.push_back(rank_cut(spec, parameter, format_.tensor_parallel));
      weights_.push_back(declare(parameter, cuts_.back()));
    }
  }
  position_tables_ = declare_position_tables(pool_, spec_, wide_type(format_.activations), format_.context);
}

Weight Model::declare(const Parameter& parameter, const Cut& cut) {
  const int64_t rows = cut.rows();
  const int64_t cols = cut.cols.count;
  if (rows == 0) return {};
  const bool packed = !format_.trainable &&
                      (parameter.kind == ParameterKind::projection || parameter.kind == ParameterKind::table);
  Encoding encoding;
  const auto matrix = [&](DType dtype, int64_t width) {
    return packed || !encoding.is_plain() ? pool_.add_packed(dtype, rows, width, parameter.experts)
                                          : pool_.add(dtype, rows, width);
  };
  if (const auto asked = format_.encodings.find(parameter.name()); asked != format_.encodings.end())
    encoding = asked->second = fitted(asked->second, parameter, cut);
  if (!encoding.is_plain()) {
    const Tensor codes = matrix(encoding.code_type(), encoding.code_cols(cols));
    return {{codes, encoding,
             encoding.is_grouped() ? matrix(encoding.scale_type(), encoding.scale_cols(cols))
                                   : pool_.add(encoding.scale_type(), rows, 1)},
            declare_lora(parameter)};
  }
  return {.values = matrix(format_.activations, cols),
          .lora = declare_lora(parameter),
          .tokens = declare_tokens(parameter)};
}

// Adapters are small, and stay whole on every rank.
void Model::declare_shards() {
  std::vector<RowShare> shares = share_rows(parameters_, trained_tensors(parameters_, {}), format_.sharding);
  for (size_t index = 0; index < trained_.size(); ++index) {
    if (trained_[index].kind == TrainedTensor::whole) shares[trained_[index].parameter] = shares_[index];
  }
  for (int index = 0; index < parameters_.size(); ++index) {
    const Parameter& parameter = parameters_[index];
    const RowShare& share = shares[index];
    cuts_.push_back(Cut::whole(parameter.rows, parameter.cols));
    cuts_.back().row_runs = {{share.first, share.rows}};
    const Tensor owned =
        share.rows > 0 ? pool_.add(format_.activations, share.rows, parameter.cols) : Tensor{};
    weights_.push_back({.values = Tensor::unplaced(format_.activations, parameter.rows, parameter.cols),
                        .lora = declare_lora(parameter),
                        .tokens = declare_tokens(parameter),
                        .shard = WeightShard{owned, share.bounds}});
  }
}

std::optional<LoraWeights> Model::declare_lora(const Parameter& parameter) {
  const int64_t width = format_.lora ? format_.lora->width(parameter) : 0;
  if (width == 0) return std::nullopt;
  return LoraWeights{.a = pool_.add(format_.activations, width, parameter.cols),
                     .scale = pool_.add(format_.activations, width, width),
                     .b = pool_.add(format_.activations, parameter.rows, width)};
}

std::optional<TokenRows> Model::declare_tokens(const Parameter& parameter) {
  constexpr int64_t kAlignedWidth = 16;  // So that the selector's products take the fast kernels.
  if (!format_.lora || !format_.lora->tokens.contains(parameter.name())) return std::nullopt;
  const std::vector<int32_t>& ids = format_.lora->tokens.at(parameter.name());
  return TokenRows{
      .ids = ids,
      .values = pool_.add(format_.activations, std::ssize(ids), parameter.cols),
      .selector = pool_.add(format_.activations, parameter.rows, round_up(std::ssize(ids), kAlignedWidth))};
}

const Tensor& Model::values(const TrainedTensor& tensor) const {
  const Weight& weight = weights_[tensor.parameter];
  if (tensor.kind == TrainedTensor::whole) return weight.values;
  if (tensor.kind == TrainedTensor::token_rows) return weight.tokens->values;
  return tensor.kind == TrainedTensor::lora_a ? weight.lora->a : weight.lora->b;
}

Tensor Model::owned_values(int trained) const {
  const TrainedTensor& tensor = trained_[trained];
  const std::optional<WeightShard>& shard = weights_[tensor.parameter].shard;
  return shard && tensor.kind == TrainedTensor::whole ? shard->values : shares_[trained].of(values(tensor));
}

void Model::allocate() {
  pool_.allocate();
  upload_position_tables(backend_, spec_, position_tables_);
  for (int index = 0; index < parameters_.size(); ++index)
    upload_adapter_constants(parameters_[index], weights_[index]);
}

void Model::upload_adapter_constants(const Parameter& parameter, const Weight& weight) {
  const auto upload_diagonal = [&](const Tensor& matrix, int64_t first_row, int64_t first_col, int64_t rows,
                                   double value) {
    upload_produced_rows(backend_, {matrix}, Cut::whole(matrix.rows, matrix.cols), first_row, rows,
                         [&](int64_t row, float* values) {
                           std::fill_n(values, matrix.cols, 0.0F);
                           values[first_col + row] = static_cast<float>(value);
                         });
  };
  if (weight.lora) {
    const int64_t width = format_.lora->block_width(parameter);
    for (int64_t first = 0; const LoraBlock& block : format_.lora->blocks(parameter)) {
      upload_diagonal(weight.lora->scale, first, first, width, block.scale);
      first += width;
    }
  }
  if (weight.tokens) {
    for (int64_t col = 0; const int32_t id : weight.tokens->ids)
      upload_diagonal(weight.tokens->selector, id, col++, 1, 1);
  }
}

void Model::load_rows(int parameter, int64_t first_row, int64_t rows, const void* values, DType dtype) {
  const Weight& target = weights_[parameter];
  if (dtype == target.values.dtype) return load_encoded_rows(parameter, first_row, rows, values, nullptr);
  const int64_t cols = parameters_[parameter].cols;
  upload_produced_rows(backend_, target, cuts_[parameter], first_row, rows, [&](int64_t row, float* widened) {
    convert(static_cast<const std::byte*>(values) + row * cols * size_of(dtype), dtype, widened, DType::f32,
            cols);
  });
}

void Model::load_encoded_rows(int parameter, int64_t first_row, int64_t rows, const void* codes,
                              const void* scales) {
  upload_encoded_rows(backend_, weights_[parameter], cuts_[parameter], first_row, rows, codes, scales);
}

void Model::randomize(uint64_t seed) {
  for (int index = 0; index < parameters_.size(); ++index) {
    const Parameter& parameter = parameters_[index];
    upload_produced_rows(backend_, weights_[index], cuts_[index], 0, parameter.rows,
                         [&](int64_t row, float* values) { initial_row(parameter, seed, row, values); });
  }
}

}  // namespace tonic
