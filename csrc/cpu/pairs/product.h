// The n×n products of a group whose features have the channels first. A crew splits channels, then rows of one.
#pragma once

#include "groups.h"

namespace g2n2::G2N2_BUILD {

// How many numbers each thread needs as `spare`, to transpose part of a matrix.
Index product_spare(const Batch& batch);

void multiply_planes(const Batch& batch, const Group& group, Team crew, Index channels, ConstMatrix a, ConstMatrix b,
                     Matrix out, bool transpose_a = false, bool transpose_b = false, Real* spare = nullptr);

// Replaces a and b by their gradients.
void multiply_planes_backward(const Batch& batch, const Group& group, Team crew, Index channels, ConstMatrix grad,
                              Matrix a, Matrix b, Real* spare);

}  // namespace g2n2::G2N2_BUILD
