// Hopper's asynchronous units, compiled once and shared by all host kernels.
#pragma once

#include "instructions.h"

namespace host {

struct SharedBarrier {
  int bytes;
  unsigned arrivals : 15, pending : 15, parity : 1;

  void initialize(int count);
  void arrive() { arrive_expecting(0); }
  void arrive_expecting(int count);
  void count_bytes(int count);  // that another block has sent
  void wait(unsigned phase);
};

struct Box {
  char* shared;
  const void* map;
  int first[4];
  SharedBarrier* barrier;
};
void start_box(const Box& box);
void store_box(const Box& box);

void store_bulk(float* global, const void* shared, int bytes, bool add);
void wait_bulk_read();
void wait_bulk_written();

struct MatrixStore {
  void* row;
  const unsigned* words;
};
void store_matrices(void* const* lanes);

struct Gemm {
  Format format;
  int columns;
  float* c;
  const unsigned* a_registers;
  unsigned long long a, b;
  bool transpose_a, transpose_b, accumulate;
};
void begin_products();
void start_product(const Gemm& product);
void commit_products();
void finish_products(int pending);

// Forgets what a block left in flight. Returns whether there was anything.
bool drop_asynchronous_work(int resident);

}  // namespace host
