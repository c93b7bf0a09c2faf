// The whole C++ API. docs/cpp-api.md is its manual.
#pragma once

#include "fuse8/chain.hpp"
#include "fuse8/context.hpp"
#include "fuse8/error.hpp"
#include "fuse8/format.hpp"
#include "fuse8/heads.hpp"
#include "fuse8/loss.hpp"
#include "fuse8/norm.hpp"
#include "fuse8/output.hpp"
#include "fuse8/quantize.hpp"
#include "fuse8/recipe.hpp"
#include "fuse8/rotary.hpp"
#include "fuse8/source.hpp"
#include "fuse8/step.hpp"
#include "fuse8/system.hpp"
#include "fuse8/transpose.hpp"
#include "fuse8/view.hpp"
