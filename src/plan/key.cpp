#include "plan/key.hpp"

#include <functional>
#include <string_view>
#include <type_traits>

namespace fuse8::plan {
namespace {

std::uint8_t trait(const ConstView& view) { return view.present() ? 1 + static_cast<int>(view.dtype) : 0; }

template <class... Traits>
Key key_of(const ConstView& x, const NormOptions& options, int sm_budget, Traits... traits) {
  return {.cols = x.cols,
          .rows = x.rows,
          .device = x.device.index(),
          .sm_budget = sm_budget,
          .traits = {static_cast<std::uint8_t>(options.kind), static_cast<std::uint8_t>(options.gamma_mode),
                     trait(x), static_cast<std::uint8_t>(traits)...}};
}

}  // namespace

std::size_t KeyHash::operator()(const Key& key) const {
  static_assert(std::has_unique_object_representations_v<Key>);
  return std::hash<std::string_view>{}({reinterpret_cast<const char*>(&key), sizeof key});
}

Key make_key(const NormForward& args, const NormOptions& options, int sm_budget) {
  return key_of(args.x, options, sm_budget, 'f', trait(args.gamma), trait(args.beta), trait(args.residual),
                trait(args.z.rowwise), trait(args.z.columnwise), args.z.scaling, args.z.swizzled);
}

Key make_key(const NormBackward& args, const NormOptions& options, int sm_budget) {
  return key_of(args.x, options, sm_budget, 'b', trait(args.gamma), trait(args.dz), trait(args.add),
                trait(args.mu), trait(args.dgamma), trait(args.dbeta));
}

}  // namespace fuse8::plan
