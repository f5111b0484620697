// The GELU between a model's layers.
#include "gelu.h"
#include "team.h"

namespace g2n2::G2N2_BUILD {

void activate(Batch batch, const Real* in, const Real* grad, Real* out, Index count) {
  expect_output(out, count);
  in_parallel(threads_for(batch, 25.0 * count / LANES), [&](Team team) {
    const Range mine = team.share(count, LINE);
    for (Index at = mine.begin; at < mine.end; at += LANES) {
      const Lanes lanes(mine.end - at);
      Gelu found[1];
      gelu({lanes.load(in + at)}, found);
      lanes.store(out + at, grad ? lanes.load(grad + at) * found[0].slope : found[0].value);
    }
  });
}

}  // namespace g2n2::G2N2_BUILD
