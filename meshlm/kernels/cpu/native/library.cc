// The one file that is compiled. It gives each kernel a handler that XLA can call.
#include "attention.h"
#include "convolution.h"
#include "cross_entropy.h"
#include "grouped.h"
#include "norm.h"
#include "packed.h"
#include "product.h"
#include "rotation.h"
#include "step.h"

namespace meshlm {

template <void (*kKernel)(const Call&)>
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
               ffi::Dictionary options) {
  kKernel(Call(pool, operands, results, options));
  return ffi::Error::Success();
}

}  // namespace meshlm

#define MESHLM_HANDLER(name, kernel)     \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(         \
      name, meshlm::Run<meshlm::kernel>, \
      xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs())

// The width of the panels that weights are to be packed in.
extern "C" int meshlm_panel_width() { return meshlm::kTileColumns; }

MESHLM_HANDLER(meshlm_product, Product);
MESHLM_HANDLER(meshlm_grouped_by_row, GroupedByRow);
MESHLM_HANDLER(meshlm_grouped_by_group, GroupedByGroup);
MESHLM_HANDLER(meshlm_column_sums, ColumnSums);
MESHLM_HANDLER(meshlm_packed_product, PackedProduct);
MESHLM_HANDLER(meshlm_attention_forward, AttentionForward);
MESHLM_HANDLER(meshlm_attention_backward, AttentionBackward);
MESHLM_HANDLER(meshlm_attention_step, AttentionStep);
MESHLM_HANDLER(meshlm_cross_entropy_forward, CrossEntropyForward);
MESHLM_HANDLER(meshlm_cross_entropy_backward, CrossEntropyBackward);
MESHLM_HANDLER(meshlm_logit_gap_forward, LogitGapForward);
MESHLM_HANDLER(meshlm_logit_gap_backward, LogitGapBackward);
MESHLM_HANDLER(meshlm_convolution_forward, ConvolutionForward);
MESHLM_HANDLER(meshlm_convolution_backward, ConvolutionBackward);
MESHLM_HANDLER(meshlm_rotate, Rotate);
MESHLM_HANDLER(meshlm_norm_forward, NormForward);
MESHLM_HANDLER(meshlm_norm_backward, NormBackward);
