"""SmolLM2-135M-Instruct in 8 bits, with its real weights."""

from duplex_stages.hub import ModelFiles
from duplex_stages.llm.local.config import DecoderConfig
from duplex_stages.llm.local.engine import load_engine
from duplex_stages.nn.shape import DecoderShape
from tests.support.agreement import Reference


def test_in_8_bits_the_default_model_predicts_nearly_what_it_does_in_fp32():
    config = DecoderConfig(kind="decoder", quantization="int8", prefill_tokens=512, threads=1)
    engine = load_engine(config, DecoderShape.read(ModelFiles(config.model)), 512)
    same, divergence = Reference(config.model, passages=2).compare(engine)
    # A thousand tokens give the share only to within a point or two.
    assert same > 0.94
    assert divergence < 0.004
