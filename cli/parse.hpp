#pragma once

#include <charconv>
#include <string_view>
#include <system_error>
#include <vector>

namespace fuse8::cli {

// The integers between the separators; none at all if any piece is something else.
template <class Integer>
std::vector<Integer> parse_integers(std::string_view text, char separator) {
  std::vector<Integer> values;
  const char* next = text.data();
  const char* const end = next + text.size();
  while (true) {
    Integer value{};
    const auto [stop, error] = std::from_chars(next, end, value);
    if (error != std::errc{}) return {};
    values.push_back(value);
    if (stop == end) return values;
    if (*stop != separator) return {};
    next = stop + 1;
  }
}

}  // namespace fuse8::cli
