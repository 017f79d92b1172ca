#pragma once
#include <cstdlib>
#define KNOB(name, fallback) ([] { static const double v = getenv(#name) ? atof(getenv(#name)) : (fallback); return v; }())
