// The operators that only the CPU has. The runtime records them, and bundles store calls of them.

#include "layers/convolution.h"
#include "layers/lookups.h"
#include "layers/matrices.h"
#include "layers/normalization.h"
#include "step.h"

namespace ort_optim {

const NamedOperator* backend::own_operators() {
  using namespace cpu;
  static const NamedOperator operators[] = {
      {"Step", make<Step>},
      {"Lookup", make<Lookup>},
      {"LookupBags", make<LookupBags>},
      {"Convolution", make<Convolve<'y'>>},
      {"ConvolutionInputGradient", make<Convolve<'x'>>},
      {"ConvolutionWeightsGradient", make<Convolve<'w'>>},
      {"MatrixProduct", make<MatrixProduct>},
      {"BatchNorm", make<BatchNorm<false>>},
      {"BatchNormGradient", make<BatchNorm<true>>},
      {"LayerNorm", make<LayerNorm<false>>},
      {"LayerNormGradient", make<LayerNorm<true>>},
      {"Gelu", make<Elementwise<&Layers::gelu, false>>},
      {"GeluGradient", make<Elementwise<&Layers::gelu, true>>},
      {"ReluGradient", make<Elementwise<&Layers::relu_gradient, true>>},
      {"SoftmaxGradient", make<SoftmaxGradient>},
      {},
  };
  return operators;
}

}  // namespace ort_optim
