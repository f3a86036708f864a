// Every kernel. Each of the model's reproduces the bits of its definition in Rust, and is compiled so that no
// operation is fused, approximated or flushed to zero.

#include "math.cuh"
#include "formats.cuh"

#include "attention.cuh"
#include "delta.cuh"
#include "drafter.cuh"
#include "float_product.cuh"
#include "indexer.cuh"
#include "integer_product.cuh"
#include "packing.cuh"
#include "rowwise.cuh"
#include "vision.cuh"
