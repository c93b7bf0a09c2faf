#include "core/text.hpp"

#include <fmt/format.h>

namespace fuse8 {

std::string format_erased(fmt::string_view pattern, fmt::format_args args) {
  return fmt::vformat(pattern, args);
}

}  // namespace fuse8
