// The implementations that the benchmark compares.
#pragma once

#include "cli/problem.hpp"

namespace fuse8::cli {

// `run` does nothing but call the library.
struct Call {
  Work run{};
  Workspace workspace{};
  bool rounds_twice = false;  // The values may pass through the input's dtype on their way out.
};

struct Provider {
  std::string name;
  // A refusal is an exception, from here or from the call. Calls share the provider's scratch memory, and
  // stay valid until it prepares another case or shape.
  std::function<Call(const Problem&)> prepare;
  bool is_peer = true;
  bool norms_only = false;
};

// Enough for most calls, so that allocation stays out of the time of a first call.
inline constexpr std::size_t kFirstWorkspaceBytes = std::size_t{32} << 20;

// fuse8's C++ API. With `Backend::Cudnn` it stands for cuDNN.
inline Provider native_provider(const Machine& machine, Backend backend) {
  const bool is_cudnn = backend == Backend::Cudnn;
  const auto pool = std::make_shared<Pool>(machine.device, kFirstWorkspaceBytes);
  const auto prepare = [=, stream = machine.stream](const Problem& problem) {
    const Operation operation = problem.call(backend);
    const Context context{stream, {pool->reserve(operation.workspace_bytes), operation.workspace_bytes}};
    return Call{[=] { operation.run(context); }, context.workspace, is_cudnn};
  };
  return {is_cudnn ? "cudnn" : "fuse8", prepare, is_cudnn, is_cudnn};
}

// A library with the nvte ABI. The operations of `overlay`, unless it is empty, take the place of its own.
Provider nvte_provider(const Machine& machine, const std::string& library, const std::string& overlay);

}  // namespace fuse8::cli
