// Reads floats from standard input, and prints their 4-bit codes on one line and their blocks'
// scales on the next. For comparing with bitsandbytes.
#include <iostream>
#include <iterator>

#include "core/slice.h"
#include "core/text.h"
#include "kernels/nf4.h"

int main() {
  const std::vector<float> values(std::istream_iterator<float>(std::cin), {});
  std::vector<uint8_t> codes(values.size());
  std::vector<float> scales(zerotrain::ceil_div(std::ssize(values), zerotrain::kNf4Block));
  zerotrain::quantize_nf4(values, codes.data(), scales.data());
  std::cout << zerotrain::join(codes, " ") << '\n' << zerotrain::join(scales, " ") << '\n';
}
