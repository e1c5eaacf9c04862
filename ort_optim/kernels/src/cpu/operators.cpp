// The operators that only the CPU has. The runtime records them, and bundles store calls of them.

#include "../exports.h"
#include "layers/activations.h"
#include "layers/attention.h"
#include "layers/convolution.h"
#include "layers/lookups.h"
#include "layers/matrices.h"
#include "layers/normalization.h"
#include "step.h"

namespace ort_optim {

const NamedOperator* backend::own_operators() {
  using namespace cpu;
  static const NamedOperator operators[] = {
      {"Step", make<Step<StepRun>>},
      {"Rows", make<Rows>},
      {"Lookup", make<Lookup>},
      {"LookupBags", make<LookupBags<sum_parts>>},
      {"Convolution", make<Convolve<'y'>>},
      {"ConvolutionInputGradient", make<Convolve<'x'>>},
      {"ConvolutionWeightsGradient", make<Convolve<'w'>>},
      {"MatrixProduct", make<MatrixProduct>},
      {"NarrowProduct", make<MatrixProduct>},
      {"BatchNorm", make<BatchNorm<false>>},
      {"BatchNormGradient", make<BatchNorm<true>>},
      {"LayerNorm", make<LayerNorm<false, true>>},
      {"LayerNormGradient", make<LayerNorm<true, true>>},
      {"RMSNorm", make<LayerNorm<false, false>>},
      {"RMSNormGradient", make<LayerNorm<true, false>>},
      {"Attention", make<Attend<false>>},
      {"AttentionGradient", make<Attend<true>>},
      {"RotaryEmbedding", make<RotaryEmbedding>},
      {"Gelu", make<Activate<false, false>>},
      {"GeluGradient", make<Activate<true, false>>},
      {"GatedActivation", make<Activate<false, true>>},
      {"GatedActivationGradient", make<Activate<true, true>>},
      {"CrossEntropy", make<CrossEntropy<false>>},
      {"CrossEntropyGradient", make<CrossEntropy<true>>},
      {"ReluGradient", make<ReluGradient>},
      {"SoftmaxGradient", make<SoftmaxGradient>},
      {},
  };
  return operators;
}

}  // namespace ort_optim

ORT_OPTIM_EXPORT int64_t ort_optim_has_bfloat16() {
  return ort_optim::cpu::maths && ort_optim::cpu::maths->layers.has_bfloat();
}
