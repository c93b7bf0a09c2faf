// Formatted text. Only text.cpp compiles fmt's formatters, which take seconds for each file that has them.
#pragma once

#include <fmt/core.h>

#include <string>

namespace fuse8 {

std::string format_erased(fmt::string_view pattern, fmt::format_args args);

template <class... Args>
std::string text(fmt::format_string<Args...> pattern, Args&&... args) {
  return format_erased(pattern, fmt::make_format_args(args...));
}

}  // namespace fuse8
