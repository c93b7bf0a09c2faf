// With FUSE8_LOG=1, counts the calls of each function and prints the counts at exit.
#pragma once

namespace fuse8::nvte {

// `function` must last as long as the process.
void log_call(const char* function, bool served);

// A call that was counted as served went on to the host after all.
void log_rerouted(const char* function);

}  // namespace fuse8::nvte
