#include "checkpoint/formats/quantized_weights.h"

#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e5m2.h>

#include <array>
#include <cmath>
#include <mutex>

#include "device/aten.h"

namespace zerotrain {
namespace {

using Decoder = std::function<void(Range elements, float* values)>;

[[noreturn]] void reject_quantized(const StoredSlice& tensor, std::string_view problem) {
  throw InputError("{}: the tensor {} {} {}. Check that config.json belongs to these weights",
                   tensor.file->path().string(), tensor.slice.tensor, describe(tensor.slice.shape),
                   problem);
}

bool holds_bytes(const StoredSlice& tensor, std::string_view type) {
  return tensor.foreign && tensor.foreign->name == type &&
         tensor.foreign->bytes == tensor.slice.size();
}

std::vector<uint8_t> read_codes(const StoredSlice& tensor, Range elements) {
  std::vector<uint8_t> codes(elements.size());
  tensor.file->read_at(tensor.offset + elements.begin, codes.data(), elements.size());
  return codes;
}

template <class Format>
std::array<float, 256> values_of_codes() {
  std::array<float, 256> values{};
  for (size_t code = 0; code < values.size(); ++code)
    values.at(code) = Format(static_cast<uint8_t>(code), Format::from_bits());
  return values;
}

// An FP8 scale covers one block of a matrix, a whole matrix, or the whole tensor.
Decoder fp8_decoder(const StoredSlice& codes, const StoredSlice& scales, const Json& block_size) {
  const Shape& shape = codes.slice.shape;
  if (shape.size() < 2 || codes.slice.size() == 0 || scales.foreign)
    reject_quantized(codes, "is not a matrix with floating-point scales");
  const int64_t columns = shape.back();
  const int64_t all_rows = codes.slice.size() / columns;
  const int64_t rows = scales.slice.size() == 1 ? all_rows : shape[shape.size() - 2];
  std::array block = {rows, columns};
  const auto is_size = [](const Json& size) {
    return size.is_number_integer() && size > 0 && size <= INT32_MAX;
  };
  if (scales.slice.size() > all_rows / rows && block_size.is_array() && block_size.size() == 2 &&
      std::ranges::all_of(block_size, is_size))
    block = block_size;
  const int64_t down = ceil_div(rows, block[0]);
  const int64_t across = ceil_div(columns, block[1]);
  if (scales.slice.size() != all_rows / rows * down * across)
    reject_quantized(scales, "does not have a scale for each block of weight_block_size");

  const std::array<float, 256> table = holds_bytes(codes, "F8_E4M3")
                                           ? values_of_codes<c10::Float8_e4m3fn>()
                                           : values_of_codes<c10::Float8_e5m2>();
  return [=, store = TensorStore({scales})](Range elements, float* values) {
    const auto first_scale = [&](int64_t row) {
      return (row / rows * down + row % rows / block[0]) * across;
    };
    const Range needed{first_scale(elements.begin / columns),
                       first_scale((elements.end - 1) / columns) + across};
    std::vector<float> factors(needed.size());
    store.read(scales.slice.subslice(needed), DType::kFp32, factors.data());
    const std::vector<uint8_t> bytes = read_codes(codes, elements);
    for (int64_t i = 0; i < elements.size();) {
      const auto [row, column] = std::div(elements.begin + i, columns);
      const float factor = factors[first_scale(row) + column / block[1] - needed.begin];
      const int64_t end = i + std::min(block[1] - column % block[1], columns - column);
      for (; i < std::min(end, elements.size()); ++i) values[i] = table.at(bytes[i]) * factor;
    }
  };
}

// The codes are [experts, outputs, inputs / 32, 16], two a byte, with a power of two for each 32.
// The tensor is [experts, inputs, outputs], so a few of its elements need all of an expert's codes.
class Mxfp4Reader {
 public:
  static Shape shape_of(const StoredSlice& codes, const StoredSlice& scales) {
    const Shape& shape = codes.slice.shape;
    if (!holds_bytes(codes, "U8") || !holds_bytes(scales, "U8") || shape.size() != 4 ||
        shape[3] != kBlock / 2 || scales.slice.shape != Shape(shape.begin(), shape.end() - 1))
      reject_quantized(codes, "and its scales are not in MXFP4's form");
    return {shape[0], shape[2] * kBlock, shape[1]};
  }

  void read(const StoredSlice& codes, const StoredSlice& scales, Range elements, float* values) {
    constexpr std::array<float, 16> kValues = {0,    0.5,  1,  1.5,  2,  3,  4,  6,
                                               -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    const Shape shape = shape_of(codes, scales);
    const int64_t inputs = shape[1];
    const int64_t outputs = shape[2];
    const std::scoped_lock lock(mutex_);
    for (int64_t i = 0; i < elements.size();) {
      const auto [row, first] = std::div(elements.begin + i, outputs);
      hold(codes, scales, row / inputs, inputs * outputs);
      for (int64_t output = first; output < outputs && i < elements.size(); ++output) {
        const int64_t place = output * inputs + row % inputs;
        values[i++] =
            kValues.at(codes_[place / 2] >> 4 * (place % 2) & 15) * factors_[place / kBlock];
      }
    }
  }

 private:
  static constexpr int64_t kBlock = 32;

  void hold(const StoredSlice& codes, const StoredSlice& scales, int64_t expert, int64_t size) {
    if (held_.second == expert && held_.first == codes.slice.tensor) return;
    held_ = {};
    codes_ = read_codes(codes, Range{expert, expert + 1}.scaled(size / 2));
    factors_.clear();
    for (const int exponent : read_codes(scales, Range{expert, expert + 1}.scaled(size / kBlock)))
      factors_.push_back(std::ldexp(1.0F, exponent - 127));
    held_ = {codes.slice.tensor, expert};
  }

  std::mutex mutex_;  // guards the members below
  std::pair<std::string, int64_t> held_;
  std::vector<uint8_t> codes_;
  std::vector<float> factors_;
};

StoredSlice expanded(const StoredSlice& codes, Slice whole, DType dtype, const Decoder& decode) {
  StoredSlice tensor{std::move(whole), dtype, codes.file, codes.offset};
  tensor.expand = [=](Range elements, void* target) {
    std::vector<float> values(elements.size());
    decode(elements, values.data());
    convert(values.data(), DType::kFp32, target, dtype, elements.size());
  };
  return tensor;
}

}  // namespace

std::vector<StoredSlice> with_dequantized_weights(std::vector<StoredSlice> stored,
                                                  const Json& settings, DType dtype) {
  std::map<std::string, const StoredSlice*> by_name;
  for (const StoredSlice& tensor : stored) by_name[tensor.slice.tensor] = &tensor;
  const auto take_scales = [&](const StoredSlice& codes, const std::string& name) {
    if (!by_name.contains(name)) reject_quantized(codes, "has no scales " + name);
    return *by_name.extract(name).mapped();
  };
  const auto mxfp4 = std::make_shared<Mxfp4Reader>();
  for (StoredSlice& tensor : stored) {
    const std::string name = tensor.slice.tensor;
    if (holds_bytes(tensor, "F8_E4M3") || holds_bytes(tensor, "F8_E5M2")) {
      tensor = expanded(tensor, tensor.slice, dtype,
                        fp8_decoder(tensor, take_scales(tensor, name + "_scale_inv"),
                                    settings.value("weight_block_size", Json())));
    } else if (tensor.foreign && name.ends_with("_blocks")) {
      const std::string own = name.substr(0, name.rfind('_'));
      const StoredSlice scales = take_scales(tensor, own + "_scales");
      tensor = expanded(tensor, Slice::whole(own, Mxfp4Reader::shape_of(tensor, scales)), dtype,
                        std::bind_front(&Mxfp4Reader::read, mxfp4, tensor, scales));
    }
  }
  std::erase_if(stored, [&](const StoredSlice& tensor) {
    const std::string& name = tensor.slice.tensor;
    return !tensor.expand && (!by_name.contains(name) || name.ends_with("activation_scale"));
  });
  return stored;
}

}  // namespace zerotrain
