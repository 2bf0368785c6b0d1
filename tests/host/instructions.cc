#include "instructions.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "proxies.h"

namespace host {
namespace {

// The compiler turns a conversion to float and then to double into a slow library call.
const auto kWidenedHalves = [] {
  std::array<float, 1 << 16> values;
  for (size_t bits = 0; bits < values.size(); ++bits) values[bits] = std::bit_cast<_Float16>(uint16_t(bits));
  return values;
}();

}  // namespace

unsigned short narrow(Format format, float value) {
  if (format == kFloat16) return std::bit_cast<uint16_t>(_Float16(value));
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float widen(Format format, unsigned bits) {
  if (format == kFloat16) return kWidenedHalves[uint16_t(bits)];
  return std::bit_cast<float>(format == kTf32 ? bits & 0xffffe000 : bits << 16);
}

float truncate(double sum) { return std::bit_cast<double>(std::bit_cast<uint64_t>(sum) & ~uint64_t{0} << 29); }

void load_matrices(void* const* records) {
  auto* lanes = reinterpret_cast<MatrixLoad* const*>(records);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (reinterpret_cast<uintptr_t>(lanes[lane]->row) % 16) fail("misaligned ldmatrix row");
    note_matrix_load(lanes[lane]->row, threadIdx.x / kLanes * kLanes + lane);
    for (int matrix = 0; matrix < 4; ++matrix) {
      auto at = [&](int row, int column) -> unsigned {
        if (lanes[0]->transposed) std::swap(row, column);
        return static_cast<const uint16_t*>(lanes[8 * matrix + row]->row)[column];
      };
      lanes[lane]->words[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

void mma(void* const* records) {
  auto* lanes = reinterpret_cast<Mma* const*>(records);
  const Format format = lanes[0]->format;
  const int per_word = format == kTf32 ? 1 : 2;
  double a[16][16], b[16][8], sums[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Mma& mine = *lanes[lane];
    for (int part = 0; part < per_word; ++part) {
      auto depth = [&](int half) { return (4 * half + lane % 4) * per_word + part; };
      for (int i = 0; i < 4; ++i) a[lane / 4 + 8 * (i % 2)][depth(i / 2)] = widen(format, mine.a[i] >> 16 * part);
      for (int i = 0; i < 2; ++i) b[depth(i)][lane / 4] = widen(format, mine.b[i] >> 16 * part);
    }
    for (int i = 0; i < 4; ++i) sums[lane / 4 + 8 * (i / 2)][lane % 4 * 2 + i % 2] = mine.c[i];
  }
  for (int k = 0; k < 8 * per_word; ++k) {
    for (int row = 0; row < 16; ++row) {
#pragma GCC unroll 2  // If it unrolls all eight first, GCC vectorises across rows and spends its time on shuffles.
      for (int column = 0; column < 8; ++column) sums[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) lanes[lane]->c[i] = truncate(sums[lane / 4 + 8 * (i / 2)][lane % 4 * 2 + i % 2]);
  }
}

}  // namespace host
