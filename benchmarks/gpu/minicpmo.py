"""MiniCPM-o duplex calls in real time: the Thinker, the Talker and Code2Wav.

python -m benchmarks.gpu.minicpmo

These are the first seconds of each call, with no camera. The Thinker speaks when its random weights
choose to, but the Talker and Code2Wav speak to every caller in every second, which is the most.
"""

from benchmarks.gpu.calls import measure, random_config
from duplex_stages.minicpmo.code2wav.stage import Code2WavStage
from duplex_stages.minicpmo.talker.config import CodeSampling
from duplex_stages.minicpmo.talker.stage import TalkerStage
from duplex_stages.minicpmo.thinker.stage import ThinkerStage


def main():
    sampling = CodeSampling(top_k=0, top_p=1.0)  # as in configs/minicpmo.toml
    configs = {
        ThinkerStage: random_config(ThinkerStage, "bfloat16", opening_units=0),
        TalkerStage: random_config(TalkerStage, "bfloat16", sampling=sampling),
        Code2WavStage: random_config(Code2WavStage),
    }
    measure("MiniCPM-o", configs, most=48)


if __name__ == "__main__":
    main()
