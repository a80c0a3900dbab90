"""Every option of every layer keeps the promises. Compiling is the cost, so each model has many options."""

import inspect
import re

import pytest

from meshlm import layers

MODELS = {
    "attention": """
        include 'gin/models/lm.gin'
        LayerStack.layers = [[@local/SelfAttention, @FeedForward], [@SelfAttention]]
        LayerStack.positions = @ALiBi
        LayerStack.sublayers = [@RMSNorm, @Convolution, 'layer', @LayerNorm, @Dropout, 'residual']
        Unitransformer.pointer = @Pointer
        local/SelfAttention.window = 8
        local/SelfAttention.num_memory_heads = 1
        local/SelfAttention.query_key_norm = True
        local/SelfAttention.norm_epsilon = 0.01
        local/SelfAttention.output_bias = True
        local/SelfAttention.positions = @YaRNPositions
        YaRNPositions.stretch = 4.0
        YaRNPositions.original_length = 16
        SelfAttention.talking_heads = True
        SelfAttention.score_cap = 2.0
        SelfAttention.score_scale = 0.3
        SelfAttention.d_value = 8
        SelfAttention.gated = True
        local/SelfAttention.value_embeddings = True
        FeedForward.activation = 'squared_relu'
        Embedding.d_embedding = 8
        Embedding.logit_cap = 5.0
    """,
    "experts": """
        include 'gin/models/lm.gin'
        include 'gin/layouts/experts.gin'
        include 'gin/optimizers/muon.gin'
        LayerStack.layers = [@Experts]
        LayerStack.positions = @LearnedPositions
        LayerStack.sublayers = ['layer', @ReZero, 'residual']
        LayerStack.scan = True
        LayerStack.rematerialize = True
        Experts.top_k = 2
        Experts.normalize_gates = False
        Experts.shared_expert = @FeedForward
        Experts.balance_bias = True
        Experts.balance_bias_rate = 0.01
        FeedForward.gated = True
        FeedForward.activation = 'sigmoid'
    """,
    "recurrent": """
        include 'gin/models/transformer.gin'
        encoder/LayerStack.layers = [@RNN, @SelfAttention]
        decoder/LayerStack.layers = [@LSTM, @CrossAttention]
        encoder/LayerStack.positions = @RelativePositions
        decoder/LayerStack.positions = @SinusoidalPositions
        LayerStack.share_weights = True
        LayerStack.scan = True
        SelfAttention.window = 8
        SelfAttention.kernel = 'blockwise'
        SelfAttention.block_size = 4
        Embedding.tokens_at_once = 8
        CrossAttention.num_memory_heads = 2
        CrossAttention.talking_heads = True
        CrossAttention.query_key_norm = True
        CrossAttention.gated = True
        SelfAttention.value_embeddings = True
    """,
    "latent_and_delta": """
        include 'gin/models/lm.gin'
        include 'gin/optimizers/mup.gin'
        LayerStack.layers = [@GatedDeltaNet, @LatentAttention]
        num_layers = 1
        LatentAttention.d_latent = 8
        LatentAttention.d_rotary = 2
        LatentAttention.d_query_latent = 8
        GatedDeltaNet.d_value = 8
        GatedDeltaNet.convolution_size = 3
        GatedDeltaNet.chunk_size = 4
        Optimization.initial_scales = {'*/output': 0}
        Optimization.learning_rate_scales = {'embedding': 4}
        Optimization.weight_decays = {'*/taps': 0}
    """,
    "transfer": """
        include 'gin/runs/transfer_tsv.gin'
        num_layers = 1
        decoder/LayerStack.positions = @RotaryPositions
        Pointer.d_kv = 8
    """,
}
# The shipped model files use these, and test_verify_shipped.py verifies those.
IN_SHIPPED_FILES = {"use_bias", "scale_scores", "tied", "scaling", "dropout_rate", "num_experts"}
SUPPLIED = {"makes_logits"}
NUMBERS = {"size", "divisor", "balance_loss", "z_loss"}
GIVES_UP_PROMISES = {"capacity_factor"}
ON_BOTH_PATHS = {"attention", "experts"}  # Between them they use every kernel of a plain training step.


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.both_paths if x in ON_BOTH_PATHS else ()) for x in MODELS]
)
def test_options_keep_the_promises(meshlm, tmp_path, name):
    (tmp_path / "model.gin").write_text(inspect.cleandoc(MODELS[name]))
    finished = meshlm("verify", f"--gin_file={tmp_path / 'model.gin'}")
    assert [line.split()[0] for line in finished.out.splitlines()] == ["passed"] * 8, (
        finished.out + finished.err
    )


def test_no_layer_or_option_is_left_out():
    used = set(re.findall(r"\w+", "".join(MODELS.values()))) | IN_SHIPPED_FILES | NUMBERS | GIVES_UP_PROMISES
    classes = [getattr(layers, name) for name in layers.__all__ if inspect.isclass(getattr(layers, name))]
    takes_context = {each for each in classes if "context" in inspect.signature(each.__call__).parameters}
    positions = {each for each in classes if issubclass(each, layers.Positions)}
    assert {each.__name__ for each in takes_context | positions} - used == {"Layer", "Positions"}
    attention = layers.SelfAttention, layers.LatentAttention, layers.GatedDeltaNet
    for layer in (*attention, layers.FeedForward, layers.Experts, layers.Embedding):
        options = inspect.signature(layer.__init__).parameters.values()
        assert {
            x.name for x in options if x.kind is x.KEYWORD_ONLY and x.default is not x.empty
        } <= used | SUPPLIED
