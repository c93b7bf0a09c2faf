#include "cli/machine.hpp"

#include <fmt/core.h>

#include <stdexcept>
#include <string_view>

#include "cli/parse.hpp"
#include "fuse8/system.hpp"

namespace fuse8::cli {
namespace {

int cuda_index(std::string_view name) {
  if (name == "auto" || name == "cuda") return 0;
  constexpr std::string_view kPrefix = "cuda:";
  if (name.starts_with(kPrefix)) {
    const auto index = parse_integers<int>(name.substr(kPrefix.size()), ':');
    if (index.size() == 1 && index[0] >= 0) return index[0];
  }
  throw std::invalid_argument(fmt::format("'{}' is no device: give auto, cpu, cuda or cuda:N", name));
}

}  // namespace

std::unique_ptr<Machine> open_machine(const std::string& name) {
  const SystemInfo system = system_info();
  if (name == "cpu" || (name == "auto" && system.cuda_devices.empty())) {
    return make_cpu_machine(system.cpu_threads);
  }
  const int index = cuda_index(name);
#ifdef FUSE8_WITH_CUDA
  if (static_cast<std::size_t>(index) < system.cuda_devices.size()) return make_cuda_machine(index);
  throw std::runtime_error(
      fmt::format("there is no CUDA device {}: this machine has {}", index, system.cuda_devices.size()));
#else
  throw std::runtime_error(fmt::format("there is no CUDA device {}: this build has no CUDA", index));
#endif
}

}  // namespace fuse8::cli
