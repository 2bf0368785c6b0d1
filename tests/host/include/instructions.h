// Tensor-core instructions and number formats, compiled once and shared by all host kernels.
#pragma once

#include "fibers.h"

namespace host {

enum Format { kBfloat16, kFloat16, kTf32 };

unsigned short narrow(Format format, float value);
float widen(Format format, unsigned bits);

// The hardware adds the terms of one instruction almost exactly, then truncates.
float truncate(double sum);

struct MatrixLoad {
  const void* row;
  bool transposed;
  unsigned words[4];
};
void load_matrices(void* const* lanes);

struct Mma {
  Format format;
  float* c;
  unsigned a[4], b[2];
};
void mma(void* const* lanes);

}  // namespace host
